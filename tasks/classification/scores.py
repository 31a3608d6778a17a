"""How well logits predict labels."""

from typing import Any

import torch

from fedloom.scores import TOP_SHARE
from tasks.data.labels import Labels


def hits(logits: torch.Tensor, labels: torch.Tensor) -> list[float]:
    return (logits.argmax(dim=1) == labels).float().tolist()


def macro_f1(logits: torch.Tensor, labels: torch.Tensor) -> float:
    """Over the labels that occur among the rows, as a site need not hold them all."""
    predicted, size = logits.argmax(dim=1), logits.shape[1]
    right = labels[predicted == labels].bincount(minlength=size).double()
    held = labels.bincount(minlength=size)
    return (2 * right / (held + predicted.bincount(minlength=size)))[held > 0].mean().item()


def pooled(logits: torch.Tensor, labels: torch.Tensor) -> dict[str, float]:
    top_share = int(logits.argmax(dim=1).bincount().max()) / len(labels)
    return {"macro_f1": macro_f1(logits, labels), TOP_SHARE: top_share}


def label_pairs(
    labels: Labels, logits: torch.Tensor, numbers: torch.Tensor
) -> list[tuple[Any, Any]]:
    """For each example, each label's probability and its own label."""
    pairs = zip(logits.softmax(dim=1).tolist(), numbers.tolist(), strict=True)
    return [(labels.merged(chances), labels.name(number)) for chances, number in pairs]
