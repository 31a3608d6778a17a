"""Sampling in batches that shrink as their texts end.

transformers' `generate` computes every row until the last one ends, and every copy of a prompt.
For short texts after a few distinct codes, that is most of its work.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fedloom.recipe import SynthesisSettings

_PADDING = -1

# From logits, the numbers of their texts and those texts' last new tokens, to the logits to use.
Adjust = Callable[[torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


@torch.no_grad()
def sample(
    model: Any,
    prompts: Sequence[tuple[int, ...]],
    ends: Callable[[int], bool],
    max_tokens: int,
    settings: SynthesisSettings,
    seed: int,
    adjust: Adjust | None = None,
) -> list[list[int] | None]:
    """For each prompt its new tokens, the ending one included.

    None where prompt and text together reached `max_tokens` without an end.
    """
    generator = torch.Generator().manual_seed(seed)
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    width = max(map(len, places))
    texts = torch.tensor([[_PADDING] * (width - len(one)) + list(one) for one in places])
    output = _read(model, texts, None)
    # For each text under way: which prompt it answers, and which row of the output it continues.
    writing, sources = torch.arange(len(prompts)), torch.tensor([places[one] for one in prompts])
    finished: list[list[int] | None] = [None] * len(prompts)
    while True:
        logits = output.logits[:, -1][sources]
        if adjust:
            logits = adjust(logits, writing, texts[:, -1] if texts.shape[1] > width else None)
        tokens = draw(logits, settings, generator)
        texts = torch.cat([texts[sources], tokens[:, None]], dim=1)
        ended = torch.tensor([ends(token) for token in tokens.tolist()])
        for row, text in zip(writing[ended].tolist(), texts[ended].tolist(), strict=True):
            finished[row] = text[width:]
        going = ~ended & ((texts != _PADDING).sum(dim=1) < max_tokens)
        if not going.any():
            return finished
        if (cache := getattr(output, "cache", None)) is not None:
            cache.reorder_cache(sources[going])
        texts, writing, sources = texts[going], writing[going], torch.arange(int(going.sum()))
        output = _read(model, texts, cache)


def draw(
    logits: torch.Tensor, settings: SynthesisSettings, generator: torch.Generator
) -> torch.Tensor:
    """A token for each row: among the `top_k` likeliest, the fewest that make up `top_p`."""
    best, tokens = logits.topk(min(settings.top_k, logits.shape[1]))
    chances = (best.float().cpu() / settings.temperature).softmax(dim=1)
    chances[chances.cumsum(dim=1) - chances >= settings.top_p] = 0
    return tokens.cpu().gather(1, torch.multinomial(chances, 1, generator=generator))[:, 0]


def _read(model: Any, texts: torch.Tensor, cache: Any) -> Any:
    """Only the last token, if `cache` holds those before it."""
    mask = (texts != _PADDING).long()
    new = slice(None) if cache is None else slice(-1, None)
    inputs = {"input_ids": texts.clamp(min=0)[:, new], "attention_mask": mask}
    known = inspect.signature(model.get_base_model().forward).parameters
    if "position_ids" in known:
        inputs["position_ids"] = (mask.cumsum(dim=1) - 1).clamp(min=0)[:, new]
    options = {} if cache is None else {"cache": cache}
    if "logits_to_keep" in known:
        options["logits_to_keep"] = 1
    on_device = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return model(**on_device, **options, use_cache=True)
