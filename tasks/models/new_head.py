"""A pretrained transformers model with LoRA on its body, and a new head that is trained in full."""

from abc import abstractmethod
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fedloom.tensors import FEATURE_MEAN, Tensors
from fedloom.tensors.levels import unstacked
from tasks.base import Task, cannot_merge
from tasks.models.adapters import AdaptedModel
from tasks.models.mixture import is_mixture
from tasks.models.model_card import loading_lines, write_model_card
from tasks.models.pretrained import Pretrained, quietly
from tasks.models.serving import add_adapter


class WithNewHead(Task):
    auto_class: ClassVar[Any]
    peft_task_type: ClassVar[str | None] = None

    @property
    @abstractmethod
    def output_names(self) -> list[str]: ...

    @abstractmethod
    def lines_to_predict(self) -> str:
        """For the model card: what `predict` does, in transformers' own terms."""

    def lines_to_load(self) -> str:
        return loading_lines(self.auto_class)

    def initial_weights(self, seed: int) -> Tensors:
        return self._with_head(self._adapted.initial_weights(seed), seed)

    def initial_weights_with_towers(self, seed: int) -> Tensors:
        return self._with_head(self._adapted.initial_weights(seed, with_towers=True), seed)

    def load(self, weights: Tensors, training: bool) -> Tensors:
        # Dropout is sized for the features themselves, and would drown their differences.
        drops = training and (FEATURE_MEAN not in weights or self.recipe.lora.dropout > 0)
        own = super().load(self._adapted.without_idle(weights), drops)
        self.is_training = training
        return own | self._adapted.idle(weights)

    def export(self, weights: Tensors, folder: Path) -> None:
        weights, task = self._adapted.without_idle(weights), self.recipe.task
        if weights.keys() == self._tensors.keys():
            self._adapted.export(weights, folder, task)
            lines = self.lines_to_load(), self.lines_to_predict()
            write_model_card(folder, task, self.output_names, *lines)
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
        return with_output_names(model, self.output_names), self.auto_class

    def with_new_head(self) -> tuple[Any, list[str]]:
        return with_new_head(self.pretrained, self.auto_class, len(self.output_names))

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


def with_output_names(model: Any, names: list[str]) -> Any:
    model.config.id2label = dict(enumerate(names))
    model.config.label2id = {name: number for number, name in enumerate(names)}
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
