"""The loss on the response only, with the output head run at those positions alone."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.functional import cross_entropy


@dataclass(frozen=True, slots=True)
class Prompted:
    tokens: NDArray[np.int32]
    prompt_length: int
    truncated: bool
    language: str | None
    reference: str

    @property
    def length(self) -> int:
        return len(self.tokens)


def response_losses(model: Any, examples: Sequence[Prompted]) -> torch.Tensor:
    """Each example's mean cross-entropy over its own response tokens."""
    shape = (len(examples), max(example.length for example in examples))
    tokens = torch.zeros(shape, dtype=torch.long)
    real = torch.zeros(shape, dtype=torch.long)
    is_label = torch.zeros(shape, dtype=torch.bool)
    for row, example in enumerate(examples):
        tokens[row, : example.length] = torch.from_numpy(example.tokens)
        real[row, : example.length] = 1
        is_label[row, example.prompt_length : example.length] = True

    tokens, real, is_label = (tensor.to(model.device) for tensor in (tokens, real, is_label))
    predicts_label = is_label[:, 1:]
    logits = _logits_at(model, tokens[:, :-1], real[:, :-1], predicts_label)
    per_token = cross_entropy(logits.float(), tokens[is_label], reduction="none")
    counts = predicts_label.sum(dim=1).tolist()
    return torch.stack([losses.mean() for losses in per_token.split(counts)])


def _logits_at(
    model: Any, tokens: torch.Tensor, mask: torch.Tensor, wanted: torch.Tensor
) -> torch.Tensor:
    """Logits of shape (wanted positions, vocabulary).

    A hook narrows the head's input inside the model's own forward pass, so whatever an
    architecture does around its head (scaling, soft-capping) still happens.
    """
    narrowed = False

    def narrow(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
        nonlocal narrowed
        narrowed = len(inputs) == 1 and inputs[0].shape[:-1] == wanted.shape
        return (inputs[0][wanted].unsqueeze(0),) if narrowed else None

    head = model.get_output_embeddings()
    hook = head.register_forward_pre_hook(narrow) if head is not None else None
    try:
        logits: torch.Tensor = model(input_ids=tokens, attention_mask=mask, use_cache=False).logits
    finally:
        if hook is not None:
            hook.remove()
    return logits[0] if narrowed else logits[wanted]
