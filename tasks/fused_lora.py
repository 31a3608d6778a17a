"""A LoRA layer whose adapter is added inside a matrix product, in place.

PEFT scales and adds it in two more passes over the output, and takes two more on the way back.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D


def fuse(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is Linear and type(layer.base_layer) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward, layer)  # type: ignore[method-assign]


def may_take_short_cuts(module: nn.Module) -> bool:
    """DP-SGD takes its gradients in evaluation mode, from each layer's own inputs, row by row."""
    return module.training or not torch.is_grad_enabled()


def _forward(layer: Any, x: Tensor) -> Any:
    base, (slot, *others) = layer.base_layer, layer.active_adapters
    a, b = layer.lora_A[slot].weight, layer.lora_B[slot].weight
    is_plain = not (others or layer.disable_adapters or torch.is_autocast_enabled(x.device.type))
    if not (is_plain and may_take_short_cuts(layer) and x.dtype == base.weight.dtype == a.dtype):
        return Linear.forward(layer, x)
    if layer.training and not isinstance(layer.lora_dropout[slot], nn.Identity):
        return Linear.forward(layer, x)
    weight = base.weight.T if isinstance(base, Conv1D) else base.weight
    inputs = (x.reshape(-1, x.shape[-1]), weight, base.bias, a, b, layer.scaling[slot])
    rows = _Adapted.apply(*inputs)  # type: ignore[no-untyped-call]
    return rows.view(*x.shape[:-1], -1)


class _Adapted(torch.autograd.Function):
    """x Wᵀ + bias + scale · x Aᵀ Bᵀ, in which W and the bias are frozen."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float
    ) -> Tensor:
        narrow = (x @ a.T).mul_(scale)
        ctx.scale = scale
        ctx.save_for_backward(x if a.requires_grad else None, narrow, weight, a, b)
        return nn.functional.linear(x, weight, bias).addmm_(narrow, b.T)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (x, narrow, weight, a, b) = gradients, ctx.saved_tensors
        wants_x, _, _, wants_a, wants_b, _ = ctx.needs_input_grad
        back = (gradient @ b).mul_(ctx.scale)
        return (
            (gradient @ weight).addmm_(back, a) if wants_x else None,
            None,
            None,
            back.T @ x if wants_a else None,
            gradient.T @ narrow if wants_b else None,
            None,
        )
