"""Long RoPE (Ding et al., 2024) has one set of rotary frequencies for short rows, and one for long.

transformers picks the set by the longest row in a pass. Here each row gets that of its own length.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor


def longest_short_row(model: Any) -> int | None:
    """None for a model whose frequencies do not depend on a row's length."""
    settings = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    if settings.get("rope_type") != "longrope":
        return None
    return int(settings["original_max_position_embeddings"])


def long_rows(model: Any, lengths: Sequence[int]) -> Tensor:
    limit = longest_short_row(model)
    return torch.tensor([limit is not None and length > limit for length in lengths])


@contextmanager
def by_row(model: Any, is_long: Tensor) -> Iterator[None]:
    """`is_long` broadcasts to the shape of the pass's tokens."""
    with ExitStack() as hooks:
        if (limit := longest_short_row(model)) and is_long.any():
            hook = partial(_each_its_own, limit, is_long)
            for layer in model.modules():
                if getattr(layer, "rope_type", None) == "longrope":
                    hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
        yield


def _each_its_own(
    limit: int, is_long: Tensor, layer: Any, arguments: Any, options: Any, _: Any
) -> tuple[Tensor, ...]:
    """The cosines and sines, of shape (row, position, feature)."""
    hidden, positions = (*arguments, *options.values())[:2]
    short = layer.forward(hidden, positions.clamp(max=limit - 1))
    long = layer.forward(hidden, torch.nn.functional.pad(positions, (0, 1), value=limit))
    chosen = is_long[..., None].to(hidden.device)
    return tuple(torch.where(chosen, a[:, :-1], b) for a, b in zip(long, short, strict=True))
