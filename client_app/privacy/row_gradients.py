"""Each row's own gradient from one backward pass over all of them, and their clipped sum."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tasks.models.taps import tapping

# From a layer, its inputs and its output's gradient to each of its parameters' gradients by row.
Sampler = Callable[[Any, list[Tensor], Tensor], Mapping[Any, Tensor]]
Clipped = tuple[dict[str, Tensor], Tensor]  # a flat gradient in each row, and the scale for each


def of_linear(layer: nn.Linear, inputs: list[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
    by_row = backprops.reshape(len(backprops), -1, layer.out_features)
    found = {}
    if layer.weight.requires_grad:
        read = inputs[0].to(by_row.dtype).reshape(len(by_row), -1, layer.in_features)
        found[layer.weight] = by_row.mT @ read
    if layer.bias is not None and layer.bias.requires_grad:
        found[layer.bias] = by_row.sum(dim=1)
    return found


def row_gradients(
    losses: Callable[[], Tensor],
    rows: int,
    trained: Mapping[str, Tensor],
    samplers: Mapping[Any, Sampler],
) -> dict[str, Tensor]:
    """Stacked along a new first dimension. The parameters are left without gradients.

    The taps are our own: Opacus's `GradSampleModule` does the same with a further copy of
    every gradient, and made a step a fifth slower than a plain one.
    """
    found: dict[Tensor, Tensor] = {}

    def record(layer: nn.Module, inputs: Any, backprops: Tensor) -> None:
        if isinstance(layer, nn.Linear) and len(backprops) != rows:
            # The model has laid its rows end to end. The self-test shows if it did otherwise.
            *inputs, backprops = (t.unflatten(0, (rows, -1)) for t in (*inputs, backprops))
        for parameter, value in samplers[layer](layer, inputs, backprops).items():
            found[parameter] = found[parameter] + value if parameter in found else value

    try:
        with tapping({layer: partial(record, layer) for layer in samplers}):
            losses().sum().backward()  # a checkpointed layer runs again in there
    finally:
        for parameter in trained.values():
            parameter.grad = None
    return {
        n: found.pop(p) if p in found else p.new_zeros(rows, *p.shape) for n, p in trained.items()
    }


def clip(gradients: Mapping[str, Tensor] | None, clip_norm: float) -> Clipped | None:
    """None if any of the stacked gradients is not finite."""
    if gradients is None:
        return None
    flat = {name: value.flatten(start_dim=1).float() for name, value in gradients.items()}
    norms = torch.stack([value.norm(dim=1) for value in flat.values()]).norm(dim=0)
    return (flat, clip_norm / norms.clamp(min=clip_norm)) if norms.isfinite().all() else None


def add_clipped(total: Mapping[str, Tensor], clipped: Clipped | None) -> None:
    if clipped is not None:
        flat, scales = clipped
        while flat:  # emptied, so that the next pass has the memory
            name, value = flat.popitem()
            total[name].view(-1).addmv_(value.T, scales)
