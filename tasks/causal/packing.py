"""Several examples in one row without padding, and their common opening in it only once.

Every layer but attention treats each position by itself. For attention alone, the row is spread
out into a padded batch, so no example sees another and the cost does not grow with the row's square.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AttentionInterface, AttentionMaskInterface

# Those that mix positions in attention only, and take them from `position_ids`. Each is tested.
ARCHITECTURES = frozenset(
    {"gemma", "gemma3_text", "gpt2", "granite", "llama", "mistral", "phi3", "qwen2", "qwen3"}
)
_ATTENTION = "packed_sdpa"


@dataclass(frozen=True)
class Spread:
    """Indices between the row and the batch."""

    to_batch: Tensor  # of shape (example, position)
    to_row: Tensor  # into the flattened batch


def allow(model: Any) -> None:
    """Changes nothing for a pass that is not packed, or for a model of another kind."""
    config = model.config
    is_causal = not getattr(config, "use_bidirectional_attention", False)
    if config.model_type in ARCHITECTURES and is_causal and config._attn_implementation == "sdpa":
        AttentionInterface.register(_ATTENTION, _attend)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_ATTENTION)


def fits(model: Any, longest: int) -> bool:
    window = getattr(model.config, "sliding_window", None)
    return model.config._attn_implementation == _ATTENTION and longest <= (window or longest)


def pack(
    rows: list[Tensor], wanted: list[Tensor], device: torch.device
) -> tuple[dict[str, Any], Tensor]:
    """The model's arguments, and where in the packed row the `wanted` positions are."""
    opening = _common_opening(rows, wanted)
    lengths, to_batch, used = [len(row) for row in rows], [], opening
    for length in lengths:
        to_batch.append(torch.cat([torch.arange(opening), used + torch.arange(length - opening)]))
        used += length - opening

    def joined(parts: list[Tensor]) -> Tensor:
        return torch.cat([parts[0], *(part[opening:] for part in parts[1:])]).to(device)

    positions = [torch.arange(length) for length in lengths]
    spread = Spread(
        to_batch=pad_sequence(to_batch, batch_first=True).to(device),
        to_row=joined([n * max(lengths) + own for n, own in enumerate(positions)]),
    )
    tokens = joined(rows)[None]
    inputs = {
        "input_ids": tokens,
        "position_ids": joined(positions)[None],
        "attention_mask": torch.ones_like(tokens),  # or transformers would build one for the row
        "spread": spread,
    }
    return inputs, joined(wanted)[None]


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
    spread: Spread | None = None,
    **options: Any,
) -> Any:
    plain = AttentionInterface()["sdpa"]
    if spread is None:
        return plain(layer, query, key, value, attention_mask, **options)

    def as_batch(heads: Tensor) -> Tensor:
        by_position = heads.squeeze(0).transpose(0, 1).index_select(0, spread.to_batch.flatten())
        return by_position.unflatten(0, spread.to_batch.shape).transpose(1, 2)

    attended, _ = plain(layer, as_batch(query), as_batch(key), as_batch(value), None, **options)
    return attended.flatten(0, 1).index_select(0, spread.to_row)[None], None
