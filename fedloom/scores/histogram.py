"""Scores that depend on the order of all rows, and are read from counts in equal bins."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedloom.scores import Score

_MAX_BINS = 10_000


@dataclass(frozen=True, kw_only=True)
class Histogram(Score):
    """`of` gives a number between 0 and `bound`, and the score is a `quantile` of those.

    Without a `quantile`, `of` also gives whether the row is a positive, and the score is the area
    under the ROC curve.
    """

    quantile: float | None = None
    bins: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.bound is None:
            raise ValueError("a histogram needs a bound, which is where its last bin ends")
        if not (isinstance(self.bins, int) and 2 <= self.bins <= _MAX_BINS):
            raise ValueError(f"bins must be a whole number from 2 to {_MAX_BINS:,}")
        if self.quantile is not None and not 0 < self.quantile < 1:
            raise ValueError("quantile must lie between 0 and 1")

    @property
    def size(self) -> int:
        """The negatives' bins come before the positives'."""
        return self.bins * (1 if self.quantile else 2)

    def checked(self, given: Any) -> int:
        """The row's cell."""
        value, is_positive = (given, False) if self.quantile else given
        place = min(max(super().checked(value) / self.ceiling, 0) * self.bins, self.bins - 1)
        return int(place) + self.bins * bool(is_positive)

    def sums(self, values: Sequence[int]) -> list[float]:
        return [float(count) for count in np.bincount(values, minlength=self.size)]

    bounded = sums  # a row adds 1 to one cell

    def figure(self, sums: Sequence[float]) -> float | None:
        counts = np.array(sums).reshape(-1, self.bins)
        return float(self.figures(counts)) if (counts.sum(axis=1) > 0).all() else None

    def figures(self, counts: NDArray[np.float64]) -> Any:
        """Of counts of shape (..., groups, bins). Noisy ones stay negative, which avoids a bias."""
        shares = counts / counts.sum(axis=-1, keepdims=True)
        first = shares[..., 0, :]
        middles = first.cumsum(axis=-1) - first / 2  # the share below the middle of each bin
        if self.quantile is None:
            return (middles * shares[..., 1, :]).sum(axis=-1).clip(0, 1)
        # How much of each bin lies below the quantile, if its rows are spread evenly over it.
        below = (self.quantile - middles) / np.maximum(abs(first), 1e-12) + 0.5
        return below.clip(0, 1).mean(axis=-1) * self.ceiling
