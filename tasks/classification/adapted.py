"""A pretrained transformers model as a classifier: LoRA on its body, and a new head."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fedloom.tensors import FEATURE_MEAN, Tensors
from fedloom.tensors.levels import unstacked
from tasks.base import cannot_merge
from tasks.classification.classifier import Classifier
from tasks.classification.model_card import loading_lines, write_model_card
from tasks.data.labels import Labels
from tasks.models.adapters import AdaptedModel
from tasks.models.mixture import is_mixture
from tasks.models.pretrained import Pretrained, quietly
from tasks.models.serving import add_adapter

_LOGITS = "logits = model(**inputs).logits"


class AdaptedClassifier(Classifier):
    auto_class: ClassVar[Any]
    peft_task_type: ClassVar[str | None] = None

    def build(self, classes: int) -> nn.Module:
        return self._adapted.peft

    def initial_weights(self, seed: int) -> Tensors:
        return self._with_head(self._adapted.initial_weights(seed), seed)

    def initial_weights_with_towers(self, seed: int) -> Tensors:
        return self._with_head(self._adapted.initial_weights(seed, with_towers=True), seed)

    def load(self, weights: Tensors, training: bool) -> Tensors:
        # Dropout is sized for the features themselves, and would drown their differences.
        training &= FEATURE_MEAN not in weights or self.recipe.lora.dropout > 0
        own = super().load(self._adapted.without_idle(weights), training)
        return own | self._adapted.idle(weights)

    def export(self, weights: Tensors, folder: Path) -> None:
        weights, task = self._adapted.without_idle(weights), self.recipe.task
        if weights.keys() == self._tensors.keys():
            self._adapted.export(weights, folder, task)
            labels = [self.labels.name(number) for number in range(len(self.labels))]
            write_model_card(folder, task, labels, *self.lines_for_the_card())
        else:  # several networks, which no one PEFT adapter can stand for
            super().export(weights, folder)

    def merged(self, weights: Tensors) -> tuple[Any, Any]:
        if is_mixture(weights):
            raise cannot_merge("it mixes two networks anew for each row")
        if frozen := unstacked(weights)[0]:
            raise cannot_merge(
                f"it adds up the outputs of {len(frozen) + 1} networks, which no one network equals"
            )
        model, _ = self.with_new_head()
        add_adapter(model, weights, self.recipe.lora)
        return with_label_names(model, self.labels), self.auto_class

    def with_new_head(self) -> tuple[Any, list[str]]:
        return with_new_head(self.pretrained, self.auto_class, len(self.labels))

    def lines_for_the_card(self) -> tuple[str, str]:
        """Those that load the model, and those that find an input's logits."""
        return loading_lines(self.auto_class), f"{self.lines_for_inputs().strip()}\n{_LOGITS}"

    @abstractmethod
    def lines_for_inputs(self) -> str:
        """For the model card: what `prepare` does, in transformers' own terms."""

    def _with_head(self, factors: Tensors, seed: int) -> Tensors:
        generator = torch.Generator().manual_seed(seed + 1)
        head = {
            name: 0.02 * torch.randn(own.shape, generator=generator)
            if own.ndim > 1
            else torch.full(own.shape, float(name.endswith("weight")))  # a norm's scale, or a bias
            for name, own in self._adapted.head.items()
        }
        return dict(sorted((factors | head).items()))

    @cached_property
    def _adapted(self) -> AdaptedModel:
        base, head = self.with_new_head()
        if not any(isinstance(layer, nn.Linear | Conv1D) for layer in base.base_model.modules()):
            raise self.pretrained.refusal('has no linear layer for LoRA. Set task.tune = "head"')
        base.to(self.placement.device)
        return AdaptedModel(base, self.recipe.lora, self.peft_task_type, head)

    @cached_property
    def _tensors(self) -> Tensors:
        return dict(sorted((self._adapted.factors | self._adapted.head).items()))


def with_label_names(model: Any, labels: Labels) -> Any:
    model.config.id2label = {number: labels.name(number) for number in range(len(labels))}
    model.config.label2id = {name: number for number, name in model.config.id2label.items()}
    model.config.problem_type = "single_label_classification"
    return model


def with_new_head(files: Pretrained, auto_class: Any, classes: int) -> tuple[Any, list[str]]:
    """The model, and the names of the modules that are not pretrained."""
    with quietly():  # transformers would report the new head at length
        model, missing = files.weights(
            auto_class, num_labels=classes, ignore_mismatched_sizes=True, dtype=torch.float32
        )
    body = model.base_model_prefix
    head = [
        name for name, part in model.named_children() if name != body and list(part.parameters())
    ]
    if any(name.startswith(f"{body}.pooler.") for name in missing):
        head.append(f"{body}.pooler.dense")
    for name in missing:
        if not name.startswith(tuple(f"{module}." for module in head)):
            raise files.refusal(f"has no weights for {name}")  # each worker would draw its own
    return model, head
