"""Image classification on a pretrained transformers model, with LoRA or with a new head alone."""

from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForImageClassification

from fedloom.tensors import Tensors
from fedloom.tensors.levels import unstacked
from tasks.base import Row, cannot_merge
from tasks.classification.adapted import AdaptedClassifier
from tasks.classification.classifier import Classifier
from tasks.models.feature_cache import FeatureCache
from tasks.models.network import Model
from tasks.models.new_head import with_new_head, with_output_names
from tasks.models.serving import parameter_of

_TOKENS_PER_IMAGE = 64
_LINES = """
from PIL import Image
from transformers import AutoImageProcessor

processor = AutoImageProcessor.from_pretrained(name, revision=revision)
inputs = processor([Image.open("image.png").convert("RGB")], return_tensors="pt")
"""


class WithLora(AdaptedClassifier):
    inputs = images = ("image",)
    auto_class = AutoModelForImageClassification

    def prepare(self, row: Row) -> bytes:
        return bytes(row["image"])  # far smaller than its pixels, and decoding is the cheap part

    def extent(self, prepared: bytes) -> tuple[int, bool]:
        return _TOKENS_PER_IMAGE, False

    def outputs(self, model: Model, inputs: list[bytes]) -> torch.Tensor:
        pixels = self.as_trained_on(_pixels(self, inputs))
        found: torch.Tensor = model(pixel_values=pixels).logits
        return found

    def lines_for_inputs(self) -> str:
        return _LINES


class HeadAlone(Classifier):
    """Each image goes through the frozen body once, and only its features are kept."""

    inputs = images = ("image",)

    def build(self, classes: int) -> nn.Module:
        return nn.Linear(len(self.dummy_examples()[0].input), classes)

    def head_alone(self, seed: int) -> Classifier:
        return self

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self._body.parameters())

    def prepare(self, row: Row) -> torch.Tensor:
        return self._cache.features(row["image"], self._features)

    def merged(self, weights: Tensors) -> tuple[Any, Any]:
        """Levels on the same frozen features are linear, so their sum is one layer."""
        auto_class = AutoModelForImageClassification
        model, head = with_new_head(self.pretrained, auto_class, len(self.labels))
        layers = [
            (path, layer)
            for name in head
            for path, layer in model.get_submodule(name).named_modules(prefix=name)
            if list(layer.parameters(recurse=False))
        ]
        if len(layers) != 1 or not isinstance(layers[0][1], nn.Linear):
            raise cannot_merge(
                "it is one linear layer, and the head of this kind of model is more than that"
            )
        frozen, current = unstacked(weights)
        for name, tensor in current.items():
            total = sum((level[name] for level in frozen), tensor)
            parameter_of(model, f"{layers[0][0]}.{name}", total.shape).copy_(total)
        model.config.problem_type = self.targets.problem_type
        return with_output_names(model, self.labels.names), auto_class

    @torch.no_grad()
    def _features(self, image: bytes) -> torch.Tensor:
        pixels = _pixels(self, [image])
        features: torch.Tensor = self._body(pixel_values=pixels).logits.flatten().cpu()
        return features

    @cached_property
    def _cache(self) -> FeatureCache:
        maker = self.pretrained.fingerprint() + self.pretrained.image_processor.to_json_string()
        return FeatureCache(
            self.placement.feature_cache, f"body {maker}{self.recipe.task.window or ''}"
        )

    @cached_property
    def _body(self) -> Any:
        model, head = with_new_head(
            self.pretrained, AutoModelForImageClassification, len(self.labels)
        )
        for name in head:
            model.set_submodule(name, nn.Identity())
        return model.to(self.placement.device).eval()


def _pixels(task: Classifier, files: list[bytes]) -> torch.Tensor:
    found = task.pretrained.image_processor(list(map(task.image, files)), return_tensors="pt")
    pixels: torch.Tensor = found["pixel_values"]
    return pixels.to(task.placement.device)
