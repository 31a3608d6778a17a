"""Learning curves, from a job's records."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any


def by_round(records: Sequence[Mapping[str, Any]], measure: str) -> dict[str, dict[int, float]]:
    """Each site's curve."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for record in records:
        if measure in record and "kept" not in record:  # that is of a level which may be deleted
            # A check that rides with a round's training measures the round before.
            is_early = "counted" in record and measure == "validation_loss"
            curves[record["site"]][record["round"] - is_early] = record[measure]
    return curves


def mean_curve(curves: Sequence[Mapping[int, float]]) -> dict[int, float]:
    """A curve that has paused or ended keeps its last value, or the mean would jump."""
    latest: dict[int, float] = {}
    mean = {}
    for step in sorted({step for curve in curves for step in curve}):
        latest |= {n: curve[step] for n, curve in enumerate(curves) if step in curve}
        mean[step] = fmean(latest.values())
    return mean
