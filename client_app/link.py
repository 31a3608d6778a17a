"""The connections between a site's own processes, neither of which can leave the machine.

Orders and rows pass through a socket pair, which has no address. Weights and gradients pass
through torch.distributed on loopback. That uses gloo even between GPUs: only adapters travel, and
a gloo call fails when a peer dies, where NCCL's would wait and then abort the whole process.
"""

import pickle
import socket
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from fedloom.tensors import Tensors

# Processes enter a collective call only after all have said that they are ready for it.
_COLLECTIVE_SECONDS = 120


class Line:
    """Raises `EOFError` or `OSError` once the other end is gone or overdue."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._reader = end.makefile("rb")

    def send(self, message: object) -> None:
        self._end.settimeout(_COLLECTIVE_SECONDS)
        self._end.sendall(pickle.dumps(message))

    def receive(self, seconds: float | None = None) -> Any:
        self._end.settimeout(seconds)
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError as error:
            raise EOFError("the message was cut short") from error

    def close(self) -> None:
        self._reader.close()
        self._end.close()


class Group:
    """Rank 0 leads. It is not torch's default group, so no other library takes part."""

    def __init__(self, meeting_file: str, rank: int, size: int) -> None:
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [gloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=_COLLECTIVE_SECONDS)
        self._group = gloo(distributed.FileStore(meeting_file, size), rank, size, options)
        self._leads = rank == 0

    @torch.no_grad()
    def share_weights(self, trained: Tensors) -> None:
        """Gives everyone the leader's."""
        flat = _flat(trained, like=trained)
        self._group.broadcast(flat, 0).wait()
        if not self._leads:
            for name, value in _named(flat, like=trained).items():
                trained[name].copy_(value)

    def add_up(self, gradient: Tensors, like: Tensors) -> Tensors:
        """The sum of everyone's, which only the leader gets. A missing tensor counts as zero."""
        flat = _flat(gradient, like)
        self._group.reduce(flat, 0).wait()
        return _named(flat, like) if self._leads else {}


def _flat(tensors: Tensors, like: Tensors) -> torch.Tensor:
    parts = [tensors[n] if n in tensors else torch.zeros_like(t) for n, t in like.items()]
    return torch.cat([part.detach().flatten() for part in parts]).cpu()


def _named(flat: torch.Tensor, like: Tensors) -> Tensors:
    parts = flat.to(next(iter(like.values())).device).split([t.numel() for t in like.values()])
    return {name: part.view(t.shape) for (name, t), part in zip(like.items(), parts, strict=True)}
