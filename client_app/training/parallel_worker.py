"""A helper process of a `ParallelWorkers`. It opens no file of the site's, and keeps no rows."""

import signal
import socket
import sys
import traceback
from contextlib import suppress

import torch

from client_app.gate.errors import classify
from client_app.training.gradients import load_for_training
from client_app.training.memory import measure_room
from client_app.training.worker_link import Line, packed, unpacked
from fedloom.errors import first_line
from fedloom.tensors import Tensors
from tasks.registry import build_task


def serve(line: Line) -> None:
    """Each answer is a pair: the failure or None, and the result."""
    recipe, placement, threads = line.receive()
    torch.set_num_threads(threads)
    task = build_task(recipe, placement)
    room = measure_room(task, recipe.privacy is not None)
    task.network  # noqa: B018 (loads the model, while the leader still allows time for that)
    line.send((None, room.holds_any_row))

    trained: Tensors = {}
    while True:
        match line.receive():
            case ("load", weights, trainable, training, seed):
                _, trained = load_for_training(task, weights, trainable, training)
                torch.manual_seed(seed)  # for dropout
                line.send((None, None))
            case ("work", work, share, weights):
                for name, value in unpacked(weights, like=trained).items():
                    trained[name].detach().copy_(value)
                found = work(task, trained, share)
                line.send((None, (list(found.gradient), found.loss)))
                line.receive()  # the leader may still be at its own share
                line.send((None, packed(found.gradient, like=trained)))
                del share, weights, found


def main(descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the leader hears it too, and ends its helpers
    line = Line(socket.socket(fileno=int(descriptor)))
    try:
        serve(line)
    except (ConnectionError, EOFError):
        pass  # the leader has gone
    except Exception as error:
        traceback.print_exc()
        with suppress(OSError):
            line.send((classify(error), first_line(error)))


if __name__ == "__main__":
    main(*sys.argv[1:])
