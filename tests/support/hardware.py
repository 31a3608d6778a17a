"""Rows, short trainings and a stand-in for a GPU's memory, for the tests of hardware."""

import torch

from client_app.privacy.dp_sgd import DpSgd
from client_app.training.loop import train
from fedloom.privacy.accounting import Release
from tests.support import tiny
from tests.support.privacy import flat, moved_weights

ROWS = [row | {"output": row["output"] * (1 + n % 3)} for n, row in enumerate(tiny.rows(4))]
# Linear in the gradient, so that a row counted twice or not at all shows.
SGD = ("train.optimiser=sgd", "train.learning_rate=0.1", "train.clip_norm=1e6")


def plain_steps(task):
    return [task.encode(ROWS[:7]), task.encode(ROWS[7:]), task.encode(ROWS[:1])]


def private_steps(task, share_passes=True, noise=0.0, rate=1.0):
    """One unit has three rows. The norm clips some units and not others."""
    units = [task.encode(ROWS[:3]), *(task.encode([row]) for row in ROWS[3:])]
    return DpSgd(units, Release(noise, rate, 2), 4.0, len(units), share_passes)


def update(task, settings, steps, **options):
    start = moved_weights(task)
    fit = train(task, start, steps(task), settings.train, trainable=start, seed=0, **options)
    return flat(fit.weights) - flat(start)


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def saved_bytes(work):
    """What autograd is given to keep, without the weights. Under checkpointing it is given less."""
    storages = {}

    def note(tensor):
        if not isinstance(tensor, torch.nn.Parameter) and not isinstance(
            tensor._base, torch.nn.Parameter
        ):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        work()
    return sum(storage.nbytes() for storage in storages.values())
