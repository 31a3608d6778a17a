"""Greedy generation in batches of like length."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from tasks.causal.long_rope import longest_short_row
from tasks.models.batching import micro_batches

_BATCH_TOKENS = 2048


def greedy_settings(model: Any, stop_tokens: Collection[int]) -> GenerationConfig:
    """Of the checkpoint's own settings, only its start, padding and end tokens remain."""
    own = model.generation_config
    declared = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
    stops = sorted({*stop_tokens, *declared} - {None})
    return GenerationConfig(
        do_sample=False,
        bos_token_id=own.bos_token_id,
        pad_token_id=own.pad_token_id,
        eos_token_id=stops or None,
    )


@torch.no_grad()
def generate(
    model: Any, prompts: Sequence[Sequence[int]], stop_tokens: Collection[int], max_new_tokens: int
) -> list[list[int]]:
    """The new tokens for each prompt, up to but without the first stop token."""
    # In place of the model's own, from which `generate` would fill in whatever is left unset.
    base = model.get_base_model()
    base.generation_config = greedy_settings(base, stop_tokens)
    stops = set(base.generation_config.eos_token_id or ())
    padding = min(stop_tokens, default=0)
    responses: list[list[int]] = [[] for _ in prompts]
    for batch in _batches([len(p) + max_new_tokens for p in prompts], longest_short_row(base)):
        width = len(prompts[batch[0]])
        gaps = [width - len(prompts[index]) for index in batch]
        tokens = [[padding] * gap + list(prompts[i]) for i, gap in zip(batch, gaps, strict=True)]
        mask = [[0] * gap + [1] * (width - gap) for gap in gaps]
        output = base.generate(
            input_ids=torch.tensor(tokens, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=max_new_tokens,
            pad_token_id=padding,
        )
        for index, new in zip(batch, output[:, width:].tolist(), strict=True):
            end = next((i for i, token in enumerate(new) if token in stops), len(new))
            responses[index] = new[:end]
    return responses


def _batches(lengths: list[int], longest_short: int | None) -> Iterator[list[int]]:
    """A row that may outgrow the short rotary frequencies would change them for its batch."""
    for batch in micro_batches(lengths, _BATCH_TOKENS):
        if longest_short and lengths[batch[0]] > longest_short:
            yield from ([index] for index in batch)
        else:
            yield batch
