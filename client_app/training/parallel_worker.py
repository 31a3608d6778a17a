"""A helper process of `ParallelWorkers`. It opens no file of the site's, and keeps no rows.

Rows and gradients without noise pass through its connection, so that is a socket pair, which has
no address. torch.distributed would open ports to every user of the machine.
"""

import pickle
import signal
import socket
import sys
import traceback
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from client_app.gate.errors import classify
from client_app.training.gradients import load_for_training
from client_app.training.memory import measure_capacity
from fedloom.errors import first_line
from fedloom.tensors import Tensors
from tasks.registry import build_task


class Connection:
    """Raises `EOFError` or `OSError` once the other end is gone or overdue."""

    def __init__(self, end: socket.socket, send_seconds: float | None = None) -> None:
        self._end = end
        self._send_seconds = send_seconds
        self._reader = end.makefile("rb")

    def send(self, message: object) -> None:
        self._end.settimeout(self._send_seconds)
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


def serve(leader: Connection) -> None:
    """Each answer is a pair: the failure or None, and the result."""
    recipe, placement, threads = leader.receive()
    torch.set_num_threads(threads)
    task = build_task(recipe, placement)
    capacity = measure_capacity(task, recipe.privacy is not None)
    task.network  # noqa: B018 (loads the model, while the leader still allows time for that)
    leader.send((None, capacity.holds_any_row))

    trained: Tensors = {}
    while True:
        match leader.receive():
            case ("load", weights, trainable, training, seed):
                _, trained = load_for_training(task, weights, trainable, training)
                torch.manual_seed(seed)  # for dropout
                leader.send((None, None))
            case ("work", work, share, weights):
                for name, value in unpacked(weights, like=trained).items():
                    trained[name].detach().copy_(value)
                found = work(task, trained, share)
                gradient = packed(found.gradient, like=trained)
                # This waits for as long as the leader is at its own share.
                leader.send((None, (list(found.gradient), found.loss, gradient)))
                del share, weights, found, gradient


def main(descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader hears it too, and ends its helpers
    leader = Connection(socket.socket(fileno=int(descriptor)))
    try:
        serve(leader)
    except (ConnectionError, EOFError):
        pass  # the leader has gone
    except Exception as error:
        traceback.print_exc()
        with suppress(OSError):
            leader.send((classify(error), first_line(error)))


if __name__ == "__main__":
    main(*sys.argv[1:])
