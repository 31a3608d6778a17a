"""Checks on dummy rows that a model's per-example gradients are right, before any is trusted.

A layer that mixes the rows of a batch, or folds them into another dimension, breaks the bound on
one unit's effect without raising any error.
"""

from collections.abc import Collection
from weakref import WeakSet

import torch

from client_app.gate.errors import SiteError
from client_app.privacy.unit_gradients import UnitGradients
from fedloom.errors import first_line
from fedloom.messages import Failure
from fedloom.tensors import Tensors
from tasks.base import Task

_TOLERANCE = 1e-2  # rounding gives about 1e-5, and a real fault about 1
_COARSE_TOLERANCE = 0.3  # for bfloat16, whose rounding gave up to 0.06 on SmolLM2-135M

_passed: WeakSet[Task] = WeakSet()


def require_sound(task: Task) -> None:
    """Tests each loaded model once."""
    if task not in _passed:
        weights = task.initial_weights(0)
        check_gradients(task, weights, weights)
        _passed.add(task)


def check_gradients(task: Task, weights: Tensors, trainable: Collection[str]) -> None:
    """Raises a `SiteError` that names the first layer at fault. Only shapes of `weights` count."""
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
        raise SiteError(
            Failure.SELF_TEST,
            f"Computing per-example gradients fails with: {first_line(error)}",
        ) from error

    expected = {name: torch.stack([row[name] for row in one_by_one]) for name in together}
    overall = torch.stack([value.norm() for value in expected.values()]).norm()
    if not overall > 0:
        raise SiteError(
            Failure.SELF_TEST,
            "Private training cannot use this model: its gradients are zero or NaN.",
        )
    tolerance = _COARSE_TOLERANCE if task.is_coarse() else _TOLERANCE
    for name, value in expected.items():
        allowed = tolerance * (value.norm() + 1e-3 * overall)
        if together[name].shape != value.shape or not (together[name] - value).norm() <= allowed:
            raise SiteError(
                Failure.SELF_TEST,
                f"Private training cannot tune {name}: its per-example gradients differ from a "
                "one-by-one loop, so the model mixes or reshapes the rows of a batch. Leave the "
                "layer out of lora.targets, or choose another model.",
            )
