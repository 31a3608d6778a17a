"""A pretrained transformers model as a classifier: LoRA on its body, and a new head."""

from abc import abstractmethod
from typing import Any

from torch import nn

from fedloom.tensors import Tensors
from tasks.classification.classifier import Classifier
from tasks.models.new_head import WithNewHead


class AdaptedClassifier(WithNewHead, Classifier):
    @property
    def output_names(self) -> list[str]:
        return self.labels.names

    def build(self, classes: int) -> nn.Module:
        return self._adapted.peft

    def merged(self, weights: Tensors) -> tuple[Any, Any]:
        model, auto_class = super().merged(weights)
        model.config.problem_type = self.targets.problem_type
        return model, auto_class

    def lines_to_predict(self) -> str:
        parts = self.lines_for_inputs(), self.lines_for_logits(), self.targets.lines_for_the_card
        return "\n".join(map(str.strip, parts))

    @abstractmethod
    def lines_for_inputs(self) -> str:
        """What `prepare` does."""

    def lines_for_logits(self) -> str:
        return "logits = model(**inputs).logits"
