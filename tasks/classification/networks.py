"""The image networks that start untrained.

They normalise by group, since a batch's statistics differ from site to site and tie its rows
together. `resnet18-bn` is the usual ResNet-18, for comparison.
"""

from itertools import pairwise

import torch
from torch import nn

_CNN_CHANNELS = (3, 16, 32, 64)
_CNN_FEATURES = 64
_GROUPS = 4
_SMALL_IMAGE = 64


def untrained(name: str, classes: int, image_size: int) -> nn.Module:
    if name == "cnn":
        return _small_cnn(classes, image_size)
    return ResNet18(classes, image_size, by_batch=name == "resnet18-bn")


def _small_cnn(classes: int, image_size: int) -> nn.Module:
    """Strided, since on a CPU a pooling layer costs as much as the convolution before it."""
    layers: list[nn.Module] = []
    for before, after in pairwise(_CNN_CHANNELS):
        kernel = 3 if layers else 5
        layers += [nn.Conv2d(before, after, kernel, 2, kernel // 2), nn.GroupNorm(_GROUPS, after)]
        layers.append(nn.ReLU())
    side = -(-image_size // 8)
    if side > 4:
        layers.append(nn.AdaptiveAvgPool2d(side := 4))
    dense = nn.Linear(_CNN_CHANNELS[-1] * side**2, _CNN_FEATURES)
    return nn.Sequential(*layers, nn.Flatten(), dense, nn.ReLU(), nn.Linear(_CNN_FEATURES, classes))


class _BatchNorm(nn.BatchNorm2d):
    def forward(self, features: torch.Tensor) -> torch.Tensor:
        """One image that has shrunk to one pixel has no variance, so the running one is used."""
        if features[:, 0].numel() > 1:
            return super().forward(features)
        stored = self.running_mean, self.running_var
        return nn.functional.batch_norm(features, *stored, self.weight, self.bias, eps=self.eps)


class ResNet18(nn.Module):
    def __init__(self, classes: int, image_size: int, by_batch: bool) -> None:
        from transformers import ResNetConfig, ResNetModel  # takes seconds, so only when needed

        super().__init__()
        sizes = [64, 128, 256, 512]
        self.body = ResNetModel(
            ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=sizes)
        )
        self.head = nn.Linear(sizes[-1], classes)
        if image_size <= _SMALL_IMAGE:  # the usual stem would shrink it to a quarter at once
            stem = nn.Conv2d(3, sizes[0], 3, padding=1, bias=False)
            self.body.set_submodule("embedder.embedder.convolution", stem)
            self.body.set_submodule("embedder.pooler", nn.Identity())
        for path, layer in list(self.body.named_modules()):
            if isinstance(layer, nn.BatchNorm2d):
                channels = layer.num_features
                norm = _BatchNorm(channels) if by_batch else nn.GroupNorm(_GROUPS, channels)
                self.body.set_submodule(path, norm)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.body(images).pooler_output.flatten(start_dim=1))
        return logits
