"""The image-classification task, on rows of image and label."""

import torch
from torch import nn

from fedloom.recipe import TaskSettings
from tasks.base import Row
from tasks.classification.classifier import Classifier
from tasks.classification.networks import untrained
from tasks.classification.thumbnails import Thumbnails
from tasks.models.network import Model

_THUMBNAILS = Thumbnails(max_bytes=256 * 2**20)


def image_classifier(settings: TaskSettings) -> type[Classifier]:
    if not settings.is_pretrained:
        return FromScratch
    from tasks.classification import pretrained_images  # PEFT takes seconds to import

    return pretrained_images.WithLora if settings.uses_lora else pretrained_images.HeadAlone


class FromScratch(Classifier):
    inputs = images = ("image",)

    def build(self, classes: int) -> nn.Module:
        return untrained(self.recipe.task.model, classes, self.recipe.task.image_size)

    def prepare(self, row: Row) -> torch.Tensor:
        return _THUMBNAILS.of(row["image"], self.recipe.task.image_size, self.recipe.task.window)

    def extent(self, prepared: torch.Tensor) -> tuple[int, bool]:
        return max(1, (self.recipe.task.image_size // 32) ** 2), False

    def outputs(self, model: Model, inputs: list[torch.Tensor]) -> torch.Tensor:
        pixels = torch.stack(inputs).to(self.placement.device)  # kept as bytes, to save memory
        found: torch.Tensor = model(self.as_trained_on(pixels / 64 - 2))
        return found
