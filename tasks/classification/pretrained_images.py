"""Image classification on a pretrained transformers model, with LoRA or with a new head alone."""

from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import AutoImageProcessor, AutoModelForImageClassification

from tasks.base import Row
from tasks.classification.adapted import AdaptedClassifier, with_new_head
from tasks.classification.classifier import Classifier, Network
from tasks.data.images import open_image
from tasks.models.pretrained import Pretrained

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

    def logits(self, network: Network, inputs: list[bytes]) -> torch.Tensor:
        pixels = _pixels(self._processor, inputs).to(self.placement.device)
        found: torch.Tensor = network(pixel_values=pixels).logits
        return found

    def lines_for_inputs(self) -> str:
        return _LINES

    @cached_property
    def _processor(self) -> Any:
        return self._files.open(AutoImageProcessor, "image processor")


class HeadAlone(Classifier):
    """Each image goes through the frozen body once, and only its features are kept."""

    inputs = images = ("image",)

    def build(self, classes: int) -> nn.Module:
        return nn.Linear(len(self.dummy_examples()[0].input), classes)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self._body.parameters())

    @torch.no_grad()
    def prepare(self, row: Row) -> torch.Tensor:
        pixels = _pixels(self._processor, [row["image"]]).to(self.placement.device)
        features: torch.Tensor = self._body(pixel_values=pixels).logits.flatten().cpu()
        return features

    @cached_property
    def _files(self) -> Pretrained:
        return Pretrained.of_task(self.recipe.task, self.placement)

    @cached_property
    def _processor(self) -> Any:
        return self._files.open(AutoImageProcessor, "image processor")

    @cached_property
    def _body(self) -> Any:
        model, head = with_new_head(self._files, AutoModelForImageClassification, len(self.labels))
        for name in head:
            model.set_submodule(name, nn.Identity())
        return model.to(self.placement.device).eval()


def _pixels(processor: Any, files: list[bytes]) -> torch.Tensor:
    images = [open_image(file) for file in files]
    pixels: torch.Tensor = processor(images, return_tensors="pt")["pixel_values"]
    return pixels
