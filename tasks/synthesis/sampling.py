"""Sampling in batches that shrink as their texts end.

transformers' `generate` computes every row until the last one ends, and every copy of a prompt.
For short texts after a few distinct codes, that is most of its work.
"""

from collections.abc import Callable
from typing import Any

import torch

from fedloom.recipe import SynthesisSettings


@torch.no_grad()
def sample(
    model: Any,
    prompts: torch.Tensor,
    ends: Callable[[int], bool],
    max_new_tokens: int,
    settings: SynthesisSettings,
    seed: int,
) -> list[list[int] | None]:
    """For each prompt its new tokens, the ending one included, or None if none came in time."""
    generator = torch.Generator().manual_seed(seed)
    distinct, sources = prompts.unique(dim=0, return_inverse=True)
    output = model(input_ids=distinct.to(model.device), use_cache=True)
    texts, writing = prompts, torch.arange(len(prompts))
    finished: list[list[int] | None] = [None] * len(prompts)
    for step in range(1, max_new_tokens + 1):
        tokens = draw(output.logits[:, -1][sources], settings, generator)
        texts = torch.cat([texts, tokens[:, None]], dim=1)
        ended = torch.tensor([ends(token) for token in tokens.tolist()])
        for row, text in zip(writing[ended].tolist(), texts[ended].tolist(), strict=True):
            finished[row] = text[-step:]
        texts, writing, sources = texts[~ended], writing[~ended], sources[~ended]
        if not len(writing) or step == max_new_tokens:
            break
        output = _advance(model, getattr(output, "past_key_values", None), sources, texts)
        sources = torch.arange(len(writing))
    return finished


def draw(logits: torch.Tensor, settings: SynthesisSettings, generator: torch.Generator) -> torch.Tensor:
    """A token for each row: among the `top_k` likeliest, the fewest that make up `top_p`."""
    best, tokens = logits.topk(min(settings.top_k, logits.shape[1]))
    chances = (best.float().cpu() / settings.temperature).softmax(dim=1)
    chances[chances.cumsum(dim=1) - chances >= settings.top_p] = 0
    return tokens.cpu().gather(1, torch.multinomial(chances, 1, generator=generator))[:, 0]


def _advance(model: Any, cache: Any, sources: torch.Tensor, texts: torch.Tensor) -> Any:
    """`sources` says which row of the cache each text continues."""
    if cache is None:  # a model that keeps no keys and values reads each text again
        return model(input_ids=texts.to(model.device), use_cache=False)
    cache.reorder_cache(sources)
    return model(input_ids=texts[:, -1:].to(model.device), past_key_values=cache, use_cache=True)
