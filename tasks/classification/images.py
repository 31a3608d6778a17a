"""The image-classification task, on rows of image and label."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from fedloom.recipe import TaskSettings
from tasks.base import Row
from tasks.classification.classifier import Classifier, Network
from tasks.classification.networks import untrained
from tasks.data.images import open_image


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
        size = self.recipe.task.image_size
        image = open_image(row["image"]).resize((size, size), Image.Resampling.BILINEAR)
        return torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous()

    def extent(self, prepared: torch.Tensor) -> tuple[int, bool]:
        return max(1, (self.recipe.task.image_size // 32) ** 2), False

    def logits(self, network: Network, inputs: list[torch.Tensor]) -> torch.Tensor:
        pixels = torch.stack(inputs).to(self.placement.device)  # kept as bytes, to save memory
        found: torch.Tensor = network(pixels / 64 - 2)
        return found
