"""Checks on dummy rows that a model's per-example gradients are right, before any is trusted.

A layer that mixes the rows of a batch, or folds them into another dimension, breaks the bound on
one unit's effect without raising any error.
"""

from collections.abc import Collection

import torch

from client_app.privacy.unit_gradients import UnitGradients
from fedloom.errors import InputError, first_line
from fedloom.tensors import Tensors
from tasks.base import Task

_TOLERANCE = 1e-2  # rounding gives about 1e-5, and a real fault about 1


def check_gradients(task: Task, weights: Tensors, trainable: Collection[str]) -> None:
    """Raises an `InputError` that names the first layer at fault. Only shapes of `weights` count."""
    # At LoRA's start B is zero, and then so is every gradient of A, right or wrong.
    generator = torch.Generator().manual_seed(0)
    probe = {name: 0.02 * torch.randn(w.shape, generator=generator) for name, w in weights.items()}
    parameters = task.load(probe, training=False)
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in trainable)
    gradients = UnitGradients(task, {name: parameters[name] for name in trainable}, 1)

    rows = task.dummy_examples()
    one_by_one = [gradients.of_unit([row]) for row in rows]
    try:
        together = gradients.of_rows(rows)
    except (IndexError, RuntimeError, ValueError) as error:
        raise InputError(
            f"Private training cannot use this model: its per-example gradients fail with: {first_line(error)}"
        ) from error

    expected = {name: torch.stack([row[name] for row in one_by_one]) for name in together}
    overall = torch.stack([value.norm() for value in expected.values()]).norm()
    if not overall > 0:
        raise InputError("Private training cannot use this model: its gradients are zero or NaN.")
    for name, value in expected.items():
        allowed = _TOLERANCE * value.norm() + 1e-5 * overall
        if together[name].shape != value.shape or not (together[name] - value).norm() <= allowed:
            raise InputError(
                f"Private training cannot tune {name}: its per-example gradients differ from a "
                "one-by-one loop, so the model mixes or reshapes the rows of a batch. Leave the "
                "layer out of lora.targets, or choose another model."
            )
