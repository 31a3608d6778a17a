"""Gradient checkpointing: a layer's activations are computed again for the backward pass.

transformers' own switch works in training mode only, and private training runs in evaluation mode.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def start_checkpointing(model: torch.nn.Module) -> bool:
    """False if nothing has changed: it was on already, or the model has no layer that allows it."""
    layers: list[Any] = [
        layer
        for layer in model.modules()
        if isinstance(layer, GradientCheckpointingLayer) and not _is_checkpointed(layer)
    ]
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)
    return bool(layers)


def _is_checkpointed(layer: torch.nn.Module) -> bool:
    return getattr(layer.forward, "func", None) is _checkpointed


def _checkpointed(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    return checkpoint(partial(forward, **options), *arguments, use_reentrant=False)
