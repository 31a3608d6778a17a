"""A classifier's last layer as a task of its own. Each row goes through the rest only once."""

import math
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import nn

from fedloom.methods.head import FEATURES
from fedloom.privacy.budget import plan_statistics
from fedloom.privacy.terms import Terms
from fedloom.recipe import SiteRecipe
from fedloom.tensors import Tensors
from fedloom.tensors.standardising import from_bounded, from_exact, unfolded
from tasks.base import Columns, Placement, Row
from tasks.classification.classifier import Classifier
from tasks.models.examples import Prepared, in_blocks


class Head(Classifier):
    def __init__(
        self, recipe: SiteRecipe, placement: Placement | None, whole: Classifier, seed: int
    ) -> None:
        super().__init__(recipe, placement)
        self.whole, self._seed = whole, seed

    @cached_property
    def columns(self) -> Columns:
        return self.whole.columns

    def build(self, classes: int) -> nn.Module:
        last = self.whole.last_layer(self._start)
        width = next(self._start[name].shape[1] for name in last if self._start[name].ndim == 2)
        return nn.Linear(width, classes, bias=len(last) > 1)

    def prepare(self, row: Row) -> torch.Tensor:
        [example] = self._with_features([self.whole._example(row, target=0)])
        features: torch.Tensor = example.input
        return features

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        return self._with_features(self.whole.encode(rows))

    def head_alone(self, seed: int) -> Classifier:
        return self

    def parameter_count(self) -> int:
        return self.whole.parameter_count()

    def in_whole(self, weights: Tensors) -> Tensors:
        """The whole classifier's starting weights, with this head."""
        return with_head(self._start, self.whole.last_layer(self._start), weights)

    def _with_features(self, examples: Sequence[Prepared]) -> list[Prepared]:
        if not examples:
            return []
        self.whole.load(self._start, training=False)
        pairs = zip(self.whole.features(examples), examples, strict=True)
        return in_blocks([Prepared(x, e.target, 1, e.truncated, e.language) for x, e in pairs])

    @cached_property
    def _start(self) -> Tensors:
        return self.whole.initial_weights(self._seed)


def with_head(weights: Tensors, last_layer: Sequence[str], head: Tensors) -> Tensors:
    """`head` has a linear layer's own names, and may have a standardisation."""
    names = {name.rpartition(".")[2]: name for name in last_layer}
    return dict(sorted((weights | {names.get(n, n): t for n, t in head.items()}).items()))


def head_of(weights: Tensors, last_layer: Sequence[str]) -> Tensors:
    return {name.rpartition(".")[2]: weights[name] for name in last_layer}


def usual_length(head: Classifier) -> float:
    """Of a row's features, by made-up rows."""
    features = torch.stack([head.head_input(example) for example in head.dummy_examples()])
    return float(features.norm(dim=1).mean().clamp(min=1e-12))


def zero_head(head: Classifier) -> Tensors:
    return {name: torch.zeros_like(tensor) for name, tensor in head.initial_weights(0).items()}


def standardised(
    head: Classifier, recipe: SiteRecipe, weights: Tensors, moments: torch.Tensor, sites: int
) -> Tensors:
    """The same layer, on features that the sum of that many sites' `moments` standardises."""
    if recipe.privacy is None:
        return unfolded(weights, from_exact(moments, centred="bias" in weights))
    noise = plan_statistics(recipe, Terms())[FEATURES].noise_multiplier
    deviation = noise * recipe.plan().statistics[FEATURES].bound * math.sqrt(sites)
    found = from_bounded(moments, usual_length(head), deviation, centred="bias" in weights)
    return unfolded(weights, found)
