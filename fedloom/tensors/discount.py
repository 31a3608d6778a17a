"""FeMAM's personal level on a classifier's shared levels that are scaled down.

Those know the training rows by heart, so at full size they would leave it nothing to learn.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from fedloom.tensors import Tensors
from fedloom.tensors.levels import stacked

# No lower, or a few unlucky validation rows could make a predictor unsure of everything.
_SCALES = [0.75**step for step in range(6)]


class Trial(NamedTuple):
    levels: list[Tensors]  # with the personal one, calibrated
    loss: float
    loss_without: float


def scaled(levels: Sequence[Tensors], last_layer: Collection[str], factor: float) -> list[Tensors]:
    """Copies whose outputs are `factor` times as large."""
    return [level | {name: factor * level[name] for name in last_layer} for level in levels]


def try_calibrated(
    shared: Sequence[Tensors],
    own: Tensors,
    discount: float,
    last_layer: Collection[str],
    loss_of: Callable[[Tensors], float],
) -> Trial:
    """Each side at its best temperature, or less confidence alone would pass for a gain.

    `loss_of` is last called for the levels that are returned.
    """

    def loss(levels: list[Tensors]) -> float:
        return loss_of(stacked(levels[:-1], levels[-1], lasting=False))

    def at_each_scale(levels: Sequence[Tensors]) -> list[list[Tensors]]:
        return [scaled(levels, last_layer, factor) for factor in _SCALES]

    discounted = scaled(shared, last_layer, 1 - discount)
    without = min(map(loss, at_each_scale(shared) + at_each_scale(discounted)))
    levels = min(at_each_scale([*discounted, own]), key=loss)
    return Trial(levels, loss(levels), without)
