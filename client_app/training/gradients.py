"""The gradient of some rows' losses, added up over as many passes as memory demands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from client_app.training.memory import plan_passes
from fedloom.tensors import Tensors
from tasks.base import Example, Task
from tasks.models.out_of_memory import in_passes


@dataclass
class Sum:
    gradient: Tensors  # without the parameters that no row has reached
    loss: float = 0.0

    def add(self, other: "Sum") -> None:
        """In place, so that it cannot run out of memory halfway."""
        self.loss += other.loss
        for name, value in other.gradient.items():
            held = self.gradient.get(name)
            self.gradient[name] = value if held is None else held.add_(value)


def loss_gradient(
    task: Task,
    trained: Tensors,
    rows: Sequence[Example],
    *,
    divisor: int,
    micro_batch_tokens: int | None,
    losses: Callable[[Sequence[Any]], torch.Tensor] | None = None,
    divisible: bool = True,
) -> Sum:
    """Of the sum of the rows' losses over `divisor`. The parameters are left without gradients."""

    def one_pass(part: Sequence[int]) -> Sum:
        try:
            share = (losses or task.losses)([rows[index] for index in part]).sum() / divisor
            share.backward()
            return Sum({n: p.grad for n, p in trained.items() if p.grad is not None}, share.item())
        finally:
            clear_gradients(trained)

    clear_gradients(trained)
    total = Sum({})
    for _, found in in_passes(plan_passes(task, rows, micro_batch_tokens), one_pass, divisible):
        total.add(found)
    return total


def clear_gradients(trained: Tensors) -> None:
    for parameter in trained.values():
        parameter.grad = None


def load_for_training(
    task: Task, weights: Tensors, trainable: Sequence[str], training: bool
) -> tuple[Tensors, Tensors]:
    """All of the model's own tensors, and those of them that are `trainable`."""
    parameters = task.load(weights, training)
    wanted = set(trainable)
    for name, parameter in parameters.items():
        parameter.requires_grad_(name in wanted)
    return parameters, {name: p for name, p in parameters.items() if name in wanted}
