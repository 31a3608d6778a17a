"""Centres and scales the features that a classifier's last layer reads.

Pretrained models differ a hundredfold in how far their features lie from zero and from each other.
Once those are standardised, one learning rate and one clipping norm suit them all. The two vectors
travel with the weights, and are folded into the layer when it is saved.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fedloom.methods.head import SIDE_WEIGHT
from fedloom.tensors import FEATURE_MEAN, FEATURE_SPREAD, Tensors

_NORM = 3.0  # of a standardised row. The bias then weighs as much as a strong direction
_VARIANCE_FLOOR = 0.01  # of the mean variance, so that a constant feature is not blown up
_LENGTH_RANGE = math.log(8)  # either side of a made-up row's length


def exact_moments(row: Tensor) -> Tensor:
    return torch.cat([row.double(), row.double().square(), torch.ones(1)])


def bounded_moments(row: Tensor, usual_length: float) -> Tensor:
    """A row's direction, its length on a bounded scale, and a count."""
    length = row.norm().clamp(min=1e-30)
    relative = ((length / usual_length).log() / _LENGTH_RANGE).clamp(-1, 1)
    return torch.cat([row / length, SIDE_WEIGHT * torch.tensor([relative, 1.0])])


def from_exact(total: Tensor, centred: bool) -> Tensors:
    """`total` is the sum of `exact_moments`. A layer without a bias cannot be `centred`."""
    first, second = (total[:-1].double() / total[-1]).chunk(2)
    mean = first * centred
    # The sums travel in float32, so a smaller variance would be their rounding.
    variance = (second - mean.square()).maximum(1e-6 * second)
    variance += _VARIANCE_FLOOR * variance.mean()
    return _standardisation(mean, variance.sqrt() * math.sqrt(len(mean)))


def from_bounded(total: Tensor, usual_length: float, deviation: float, centred: bool) -> Tensors:
    """`total` is the sum of `bounded_moments`, with noise of that `deviation` in each cell.

    All features get one spread, since their own variances would be mostly noise.
    """
    count = max(total[-1].item(), deviation) / SIDE_WEIGHT
    relative = (total[-2] / SIDE_WEIGHT / count).clamp(-1, 1).item()
    length = usual_length * math.exp(relative * _LENGTH_RANGE)
    direction = total[:-2].double() / count
    found, noise = direction.square().sum().item(), len(direction) * (deviation / count) ** 2
    kept = max(1 - noise / found, 0.0) * centred if found else 0.0  # James and Stein's shrinkage
    # The rows' distance from this mean: from the true one, and its own error.
    distance = math.sqrt(max(1 - kept * (found - noise), kept * noise, 1e-4))
    return _standardisation(
        length * kept * direction, torch.full_like(direction, length * distance)
    )


def _standardisation(mean: Tensor, spread: Tensor) -> Tensors:
    return {FEATURE_MEAN: mean.float(), FEATURE_SPREAD: (spread / _NORM).float().clamp(min=1e-12)}


def without_standardisation(weights: Tensors) -> Tensors:
    return {n: t for n, t in weights.items() if n not in (FEATURE_MEAN, FEATURE_SPREAD)}


def unfolded(layer: Tensors, standardisation: Tensors) -> Tensors:
    """A linear `layer` that gives the same outputs from standardised features."""
    weight, mean = layer["weight"], standardisation[FEATURE_MEAN]
    bias = {"bias": layer["bias"] + weight @ mean} if "bias" in layer else {}
    return bias | {"weight": weight * standardisation[FEATURE_SPREAD]} | standardisation


def folded(weights: Tensors, last_layer: Sequence[str]) -> Tensors:
    """The same network, with a last layer that reads the features as they are."""
    if FEATURE_MEAN not in weights:
        return weights
    *biases, matrix = sorted(last_layer, key=lambda name: weights[name].ndim)
    scaled = weights[matrix].double() / weights[FEATURE_SPREAD].double()
    shifted = {n: (weights[n] - scaled @ weights[FEATURE_MEAN].double()).float() for n in biases}
    return without_standardisation(weights) | {matrix: scaled.float()} | shifted
