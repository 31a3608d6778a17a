"""Several examples in one row without padding, and their common opening in it only once.

Every layer but attention treats each position by itself. Attention runs example by example, so no
example sees another, and the cost does not grow with the square of the row's length.
"""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

# Those that mix positions in attention only, and take them from `position_ids`. Each is tested.
ARCHITECTURES = frozenset(
    {"gemma", "gemma3_text", "gpt2", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3"}
)
_ATTENTION = "packed_sdpa"


@dataclass
class Parts:
    """The row holds the first example whole, and then the others without the opening."""

    opening: int
    sizes: list[int]
    device: torch.device
    _masks: dict[int | None, list[Tensor | None]] = field(default_factory=dict)

    def masks(self, window: int | None) -> list[Tensor | None]:
        """For a layer with this sliding window. None where plain causal attention will do."""
        if window not in self._masks:
            first, *others = self.sizes
            rest = [self._mask(size, self.opening, window) for size in others]
            self._masks[window] = [self._mask(first, 0, window), *rest]
        return self._masks[window]

    def _mask(self, size: int, start: int, window: int | None) -> Tensor | None:
        reach = window or start + size
        if start == 0 and size <= reach:
            return None
        everything = torch.ones(1, 1, size, start + size, dtype=torch.bool, device=self.device)
        return everything.tril(start).triu(start - reach + 1)


def allow(model: Any) -> None:
    """Changes nothing for a pass that is not packed, or for a model of another kind."""
    config = model.config
    is_causal = not getattr(config, "use_bidirectional_attention", False)
    if config.model_type in ARCHITECTURES and is_causal and config._attn_implementation == "sdpa":
        AttentionInterface.register(_ATTENTION, _attend)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_ATTENTION)


def is_allowed(model: Any) -> bool:
    return bool(model.config._attn_implementation == _ATTENTION)


def pack(
    rows: list[Tensor], wanted: list[Tensor], device: torch.device
) -> tuple[dict[str, Any], Tensor]:
    """The model's arguments, and where in the packed row the `wanted` positions are."""
    opening = _common_opening(rows, wanted)
    starts = [0] + [opening] * (len(rows) - 1)

    def joined(whole: list[Tensor]) -> Tensor:
        return torch.cat([row[at:] for row, at in zip(whole, starts, strict=True)])[None].to(device)

    sizes = [len(row) - start for row, start in zip(rows, starts, strict=True)]
    tokens = joined(rows)
    inputs = {
        "input_ids": tokens,
        "position_ids": joined([torch.arange(len(row)) for row in rows]),
        "attention_mask": torch.ones_like(tokens),  # or transformers would build one for the row
        "parts": Parts(opening, sizes, device),
    }
    return inputs, joined(wanted)


def _common_opening(rows: list[Tensor], wanted: list[Tensor]) -> int:
    """It ends before the first wanted position, which each example needs for itself."""
    shortest = min(map(len, rows))
    tokens = torch.stack([row[:shortest] for row in rows])
    is_wanted = torch.stack([marks[:shortest] for marks in wanted]).any(dim=0)
    return int(((tokens == tokens[0]).all(dim=0) & ~is_wanted).cumprod(dim=0).sum())


def _attend(
    layer: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    parts: Parts | None = None,
    **options: Any,
) -> Any:
    """The tensors are of shape (1, head, position, feature)."""
    plain = AttentionInterface()["sdpa"]
    if parts is None:
        return plain(layer, query, key, value, attention_mask, **options)

    def seen_by_each(heads: Tensor) -> list[Tensor]:
        first, *others = heads.split(parts.sizes, dim=2)
        opening = first[:, :, : parts.opening]
        return [first, *(torch.cat([opening, own], dim=2) for own in others)]

    masks = parts.masks(options.get("sliding_window"))
    each = (query.split(parts.sizes, dim=2), seen_by_each(key), seen_by_each(value), masks)
    attended = [plain(layer, *part, **options)[0] for part in zip(*each, strict=True)]
    return torch.cat(attended, dim=1), None
