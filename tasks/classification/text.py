"""The text-classification task: a pretrained model with LoRA, on rows of text and label."""

from functools import cached_property
from typing import Any, ClassVar

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForSequenceClassification

from fedloom.recipe import TaskSettings
from fedloom.tensors import Tensors
from tasks.base import Row
from tasks.classification.adapted import AdaptedClassifier
from tasks.classification.classifier import Classifier
from tasks.models.network import Model

Tokens = tuple[torch.Tensor, bool]  # and whether the text was cut

_LINES = """
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, pad_token={padding!r})
base.config.get_text_config().pad_token_id = tokenizer.pad_token_id
texts = ["A text."]
inputs = tokenizer(texts, padding=True, truncation=True, max_length={limit}, return_tensors="pt")
"""


def text_classifier(settings: TaskSettings) -> type[Classifier]:
    from tasks.classification import mean_pooled  # which builds on this module

    if settings.tune == "head":
        return mean_pooled.HeadAlone
    return mean_pooled.WithLora if settings.pooling == "mean" else TextClassification


class TextClassification(AdaptedClassifier):
    auto_class: ClassVar[Any] = AutoModelForSequenceClassification
    peft_task_type: ClassVar[str | None] = "SEQ_CLS"

    def build(self, classes: int) -> torch.nn.Module:
        self.pretrained.tell_padding(self._adapted.peft.get_base_model())
        return super().build(classes)

    def prepare(self, row: Row) -> Tokens:
        def encoded(limit: int) -> list[int]:
            tokens: list[int] = self.pretrained.tokenizer.encode(
                row["text"], truncation=True, max_length=limit, split_special_tokens=True
            )
            return tokens

        tokens = encoded(self._max_tokens + 1)
        is_cut = len(tokens) > self._max_tokens
        return torch.tensor(encoded(self._max_tokens) if is_cut else tokens), is_cut

    def extent(self, prepared: Tokens) -> tuple[int, bool]:
        return len(prepared[0]), prepared[1]

    def outputs(self, model: Model, inputs: list[Tokens]) -> torch.Tensor:
        rows, device = [tokens for tokens, _ in inputs], self.placement.device
        padded = pad_sequence(rows, True, self.pretrained.tokenizer.pad_token_id)
        mask = pad_sequence([torch.ones_like(tokens) for tokens in rows], True)
        found = model(input_ids=padded.to(device), attention_mask=mask.to(device))
        logits: torch.Tensor = found["logits"]
        return logits

    def merged(self, weights: Tensors) -> tuple[Any, Any]:
        model, auto_class = super().merged(weights)
        self.pretrained.tell_padding(model)
        return model, auto_class

    def lines_for_inputs(self) -> str:
        self.pretrained.require_padding()
        return _LINES.format(padding=self.pretrained.tokenizer.pad_token, limit=self._max_tokens)

    @cached_property
    def _max_tokens(self) -> int:
        return self.pretrained.encoder_tokens(self.recipe.task.max_tokens)
