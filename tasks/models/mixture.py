"""A second body for a network, and a gate that mixes the two for each row.

Both bodies end in the network's one last layer. That layer is linear, so mixing their logits is
the same as mixing their features.
"""

from collections.abc import Callable, Collection

import torch
from torch import nn
from torch.nn.functional import linear

from fedloom.tensors import Tensors, is_statistic, prefixed, under
from fedloom.tensors.standardising import without_standardisation

_EXPERT, _GATE_WEIGHT, _GATE_BIAS = "expert/", "gate/weight", "gate/bias"


def is_mixture(weights: Tensors) -> bool:
    return _GATE_WEIGHT in weights


def second_expert(weights: Tensors, last_layer: Collection[str]) -> Tensors:
    """What makes `weights` a mixture that predicts as before: a copy of the body, an even gate."""
    features = next(weights[name].shape[1] for name in last_layer if weights[name].ndim == 2)
    plain = without_standardisation(weights)  # which both experts share, as they do the last layer
    body = {name: tensor for name, tensor in plain.items() if name not in last_layer}
    gate = {_GATE_WEIGHT: torch.zeros(2, 2 * features), _GATE_BIAS: torch.zeros(2)}
    return prefixed(_EXPERT, body) | gate


class Mixture:
    def __init__(self, own: Tensors, last_layer: Collection[str], head: nn.Linear) -> None:
        self._head = head
        self.tensors: Tensors = {}
        for name, tensor in second_expert(own, last_layer).items():
            copy = tensor.detach().to(head.weight.device, copy=True)
            self.tensors[name] = copy if is_statistic(name) else nn.Parameter(copy)

    def logits(self, run_with: Callable[[Tensors], torch.Tensor]) -> torch.Tensor:
        """`run_with` gives the network's logits with some of its tensors replaced."""
        features: list[torch.Tensor] = []
        with self._head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
            experts = torch.stack([run_with({}), run_with(under(_EXPERT, self.tensors))], dim=1)
        gate = linear(
            torch.cat(features, dim=1), self.tensors[_GATE_WEIGHT], self.tensors[_GATE_BIAS]
        )
        return (gate.softmax(dim=1)[:, :, None] * experts).sum(dim=1)
