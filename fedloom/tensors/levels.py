"""A predictor that is a sum of models, as one set of named tensors.

The last level keeps its plain names and is the one that trains. Those below it are frozen, and
their names begin with their place, as in "level-0/head.weight".
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch

from fedloom.tensors import Tensors

_LASTING, _PASSING = "level-", "passing-"


def stacked(frozen: Sequence[Tensors], current: Tensors, lasting: bool = True) -> Tensors:
    """`lasting` levels will be met again, so their outputs are worth keeping."""
    kind = _LASTING if lasting else _PASSING
    below = {f"{kind}{n}/{name}": t for n, level in enumerate(frozen) for name, t in level.items()}
    return below | current


def unstacked(weights: Tensors) -> tuple[list[Tensors], Tensors]:
    """The frozen levels in order, and the current one."""
    frozen: dict[int, Tensors] = defaultdict(dict)
    current = {}
    for name, tensor in weights.items():
        if name.startswith((_LASTING, _PASSING)):
            place, _, own_name = name.partition("/")
            frozen[int(place.partition("-")[2])][own_name] = tensor
        else:
            current[name] = tensor
    return [frozen[place] for place in sorted(frozen)], current


def is_lasting(weights: Tensors) -> bool:
    return not any(name.startswith(_PASSING) for name in weights)


def blank_level(model: Tensors, last_layer: Collection[str]) -> Tensors:
    """A copy that adds nothing to a prediction, but starts from the features of `model`."""
    return {name: torch.zeros_like(t) if name in last_layer else t for name, t in model.items()}


def with_prior(
    model: Tensors, last_layer: Collection[str], counts: torch.Tensor, sign: int = 1
) -> Tensors:
    """With the logarithm of each label's count, plus one, added to the last layer's bias.

    It is shrunk as James and Stein would, so counts that are even but for chance add nothing.
    """
    even = counts.float().mean().clamp(min=1e-9)
    chi_square = ((counts - even).square().sum() / even).item()
    logs = counts.float().log1p() * (1 - (len(counts) - 1) / max(chi_square, len(counts) - 1, 1e-9))
    biases = [name for name in last_layer if model[name].shape == counts.shape]
    return model | {name: model[name] + sign * (logs - logs.mean()) for name in biases}


def is_gain(before: float | None, after: float | None, min_gain: float) -> bool:
    """Whether a level earns its place. With no loss to judge by, it does."""
    return before is None or after is None or after < before * (1 - min_gain)
