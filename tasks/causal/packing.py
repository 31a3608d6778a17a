"""Several examples in one row without padding, and their common opening in it only once.

Every layer but attention treats each position by itself. For attention the examples are laid out
side by side again, so that none sees another, and the cost does not grow with the square of the
row's length. Those of like length share a call, which on a GPU costs more than its arithmetic.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from tasks.batching import micro_batches

# Those that mix positions in attention only, and take them from `position_ids`. Each is tested.
ARCHITECTURES = frozenset(
    {"gemma", "gemma3_text", "gpt2", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3"}
)
_ATTENTION = "packed_sdpa"


@dataclass(frozen=True)
class Parts:
    """Where each example's tokens are in the packed row."""

    blocks: list[Tensor]  # of examples of like length, with a line of positions for each
    packed: Tensor  # the row's positions, among those of all blocks in turn

    @classmethod
    def of(cls, lengths: list[int], opening: int, device: torch.device) -> Self:
        """The row holds the first example whole, and then the others without the opening."""
        sizes = [length - opening for length in lengths]
        shared, *own = torch.arange(opening + sum(sizes)).split([opening, *sizes])
        blocks, found, offset = [], {}, 0
        for group in micro_batches(lengths, max(lengths) * len(lengths)):
            width = lengths[group[0]]
            # Padded with its own last token, so that nothing of one example reaches another.
            columns = [torch.arange(width).clamp(max=lengths[i] - 1) for i in group]
            lines = [torch.cat([shared, own[i]])[at] for i, at in zip(group, columns, strict=True)]
            blocks.append(torch.stack(lines).to(device))
            for index in group:
                found[index] = offset + torch.arange(opening if index else 0, lengths[index])
                offset += width
        return cls(blocks, torch.cat([found[index] for index in sorted(found)]).to(device))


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

    tokens = joined(rows)
    inputs = {
        "input_ids": tokens,
        "position_ids": joined([torch.arange(len(row)) for row in rows]),
        "attention_mask": torch.ones_like(tokens),  # or transformers would build one for the row
        "parts": Parts.of([len(row) for row in rows], opening, device),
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

    by_position = [heads[0].transpose(0, 1) for heads in (query, key, value)]
    attended = []
    for block in parts.blocks:
        lines = [
            heads.index_select(0, block.flatten()).unflatten(0, block.shape).transpose(1, 2)
            for heads in by_position
        ]
        mask = _window_mask(block.shape[1], options.get("sliding_window"), query.device)
        attended.append(plain(layer, *lines, mask, **options)[0].flatten(0, 1))
    return torch.cat(attended).index_select(0, parts.packed)[None], None


def _window_mask(length: int, window: int | None, device: torch.device) -> Tensor | None:
    """None where plain causal attention will do."""
    if window is None or length <= window:
        return None
    return torch.ones(1, 1, length, length, dtype=torch.bool, device=device).tril().triu(1 - window)
