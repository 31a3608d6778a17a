"""Greedy generation in batches of like length."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from tasks.batching import micro_batches

_BATCH_TOKENS = 2048


@torch.no_grad()
def generate(
    model: Any, prompts: Sequence[Sequence[int]], stop_tokens: Collection[int], max_new_tokens: int
) -> list[list[int]]:
    """The new tokens for each prompt, up to but without the first stop token."""
    padding = min(stop_tokens, default=0)
    responses: list[list[int]] = [[] for _ in prompts]
    for batch in micro_batches([len(p) + max_new_tokens for p in prompts], _BATCH_TOKENS):
        width = len(prompts[batch[0]])
        gaps = [width - len(prompts[index]) for index in batch]
        tokens = [[padding] * gap + list(prompts[i]) for i, gap in zip(batch, gaps, strict=True)]
        mask = [[0] * gap + [1] * (width - gap) for gap in gaps]
        output = model.generate(
            input_ids=torch.tensor(tokens, device=model.device),
            attention_mask=torch.tensor(mask, device=model.device),
            generation_config=GenerationConfig(
                do_sample=False,
                max_new_tokens=max_new_tokens,
                eos_token_id=sorted(stop_tokens) or None,
                pad_token_id=padding,
            ),
        )
        for index, new in zip(batch, output[:, width:].tolist(), strict=True):
            end = next((i for i, token in enumerate(new) if token in stop_tokens), len(new))
            responses[index] = new[:end]
    return responses
