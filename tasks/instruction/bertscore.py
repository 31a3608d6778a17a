"""BERTScore F1 (Zhang et al., 2020), without idf weights or baseline rescaling.

Written out because the authors' package has had no release since 2023 and TorchMetrics 1.9
disagrees with it on texts of mixed length. The tests hold this to the authors' numbers.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

from fedloom.errors import InputError
from tasks.models.hub import find_model

_MAX_TOKENS = 512


class BertScorer:
    def __init__(self, model: str, layer: int) -> None:
        self._folder = find_model(model, key="eval.bertscore_model").folder
        self._layer = layer

    def check(self) -> None:
        layers = AutoConfig.from_pretrained(self._folder).num_hidden_layers
        if self._layer > layers:
            raise InputError(
                f"eval.bertscore_layer is {self._layer}, but eval.bertscore_model has only "
                f"{layers} layers."
            )

    def f1(self, responses: Sequence[str], references: Sequence[str]) -> list[float]:
        return [self._pair(*pair) for pair in zip(responses, references, strict=True)]

    def _pair(self, response: str, reference: str) -> float:
        (ours, our_words), (theirs, their_words) = self._embed(response), self._embed(reference)
        if not our_words.any() or not their_words.any():
            return 0.0
        similarity = ours @ theirs.T
        precision = similarity.amax(dim=1)[our_words].mean()
        recall = similarity.amax(dim=0)[their_words].mean()
        return float((2 * precision * recall / (precision + recall)).nan_to_num())

    @torch.no_grad()
    def _embed(self, text: str) -> tuple[torch.Tensor, torch.Tensor]:
        """A unit vector per token, and which tokens are the text's own."""
        tokenizer, model = self._loaded
        limit = min(_MAX_TOKENS, tokenizer.model_max_length)
        inputs = tokenizer(
            text.strip(),
            truncation=True,
            max_length=limit,
            return_tensors="pt",
            return_special_tokens_mask=True,
        )
        is_word = inputs.pop("special_tokens_mask")[0] == 0
        if not is_word.any():  # a tokenizer without special tokens leaves the model no input
            return torch.empty(0), is_word
        states = model(**inputs, output_hidden_states=True).hidden_states[self._layer][0]
        return torch.nn.functional.normalize(states, dim=-1), is_word

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        model = AutoModel.from_pretrained(self._folder, dtype=torch.float32, use_kernels=False)
        return AutoTokenizer.from_pretrained(self._folder), model.eval()
