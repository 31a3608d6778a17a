"""Shows a layer's inputs and its output's gradient, from which per-example gradients follow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Tap = Callable[[list[Tensor], Tensor], None]

_taps: dict[nn.Module, Tap] = {}  # not by thread: on a GPU the backward pass has one of its own


@contextmanager
def tapping(taps: Mapping[nn.Module, Tap]) -> Iterator[None]:
    """Each tap is called in the backward pass. A tapped layer may get no gradient of its own."""
    with ExitStack() as hooks:  # none may remain, as the model serves other sites' turns too
        for layer, tap in taps.items():
            _taps[layer] = tap
            hooks.callback(_taps.pop, layer)
            hooks.enter_context(layer.register_forward_hook(_on_forward))
        yield


def tap_of(layer: nn.Module) -> Tap | None:
    """For code that does a layer's work without calling it, and so must call its tap."""
    return _taps.get(layer)


def _on_forward(layer: nn.Module, inputs: Any, output: Tensor) -> None:
    if output.requires_grad:  # unlike a frozen level's pass through the same layer
        output.register_hook(partial(_on_backward, _taps[layer], [_Saved.hold(inputs)]))


def _on_backward(tap: Tap, held: list[Any], gradient: Tensor) -> None:
    anchor = held.pop()  # the inputs go with it, so it must outlive the call and no more
    tap(list(anchor.grad_fn.saved_tensors), gradient)


class _Saved(torch.autograd.Function):
    """Holds a layer's inputs as autograd does, so that checkpointing can drop and restore them."""

    @classmethod
    def hold(cls, inputs: Sequence[Tensor]) -> Any:
        anchor, detached = torch.empty(0, requires_grad=True), [one.detach() for one in inputs]
        return cls.apply(anchor, *detached)  # type: ignore[no-untyped-call]

    @staticmethod
    def forward(context: Any, anchor: Tensor, *inputs: Tensor) -> Tensor:
        context.save_for_backward(*inputs)
        return anchor.clone()
