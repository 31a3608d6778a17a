"""The connection between a site's worker and one of its helpers.

Rows and gradients without noise pass through it, so it is a socket pair, which has no address.
torch.distributed would open ports to every user of the machine.
"""

import pickle
import socket
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedloom.tensors import Tensors

_SEND_SECONDS = 120  # much is sent only to a process that is waiting for it


class Line:
    """Raises `EOFError` or `OSError` once the other end is gone or overdue."""

    def __init__(self, end: socket.socket) -> None:
        self._end = end
        self._reader = end.makefile("rb")

    def send(self, message: object) -> None:
        self._end.settimeout(_SEND_SECONDS)
        self._end.sendall(pickle.dumps(message, protocol=5))

    def receive(self, seconds: float | None = None) -> Any:
        self._end.settimeout(seconds)
        try:
            return pickle.load(self._reader)
        except pickle.UnpicklingError as error:
            raise EOFError("the message was cut short") from error

    def close(self) -> None:
        self._reader.close()
        self._end.close()


def packed(tensors: Tensors, like: Tensors) -> NDArray[np.float32]:
    """In one piece, for one copy from the device. A missing tensor counts as zero."""
    parts = [tensors[n] if n in tensors else torch.zeros_like(t) for n, t in like.items()]
    return torch.cat([part.detach().flatten() for part in parts]).float().cpu().numpy()


def unpacked(values: NDArray[np.float32], like: Tensors) -> Tensors:
    flat = torch.from_numpy(values).to(next(iter(like.values())))
    parts = flat.split([tensor.numel() for tensor in like.values()])
    return {name: part.view(t.shape) for (name, t), part in zip(like.items(), parts, strict=True)}
