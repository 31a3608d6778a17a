"""Paired comparisons: what one method gained over another, replicate by replicate."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

ALPHA = 0.05

_BOOTSTRAP_DRAWS = 10_000
_SIGN_FLIPS = 2**16  # all there are for 16 pairs; beyond that, a seeded sample


@dataclass(frozen=True)
class Paired:
    gain: float  # the mean difference, signed so that more is better
    interval: tuple[float, float] | None  # 95%, percentile bootstrap
    effect_size: float | None  # d_z; none without any variation
    win_rate: float  # a tie is no win
    p: float  # two-sided, by sign flips


def compare(gains: Mapping[str, Sequence[float]]) -> dict[str, Paired]:
    """Several measures at once, since drawing the resamples takes longer than using them."""
    # Rounded, so that a difference in the last digit of a sum is a tie.
    table = np.array(list(gains.values()), dtype=float).round(12)
    if table.shape[1] == 1:
        return {
            name: Paired(float(gain), None, None, float(gain > 0), 1.0)
            for name, (gain,) in zip(gains, table, strict=True)
        }
    common = {"statistic": np.mean, "axis": 1, "vectorized": True, "batch": 2048}
    low, high = stats.bootstrap(
        (table,), n_resamples=_BOOTSTRAP_DRAWS, method="percentile", rng=0, **common
    ).confidence_interval
    p = stats.permutation_test(
        (table,), permutation_type="samples", n_resamples=_SIGN_FLIPS, rng=0, **common
    ).pvalue
    return {
        name: Paired(
            gain=float(row.mean()),
            interval=(float(low[n]), float(high[n])),
            effect_size=float(row.mean() / row.std(ddof=1)) if np.ptp(row) else None,
            win_rate=float((row > 0).mean()),
            p=float(p[n]),
        )
        for n, (name, row) in enumerate(zip(gains, table, strict=True))
    }


def holm(p_values: Mapping[str, float]) -> dict[str, float]:
    """Corrects for testing several at once. SciPy has only the weaker false discovery rate."""
    corrected, highest = {}, 0.0
    for rank, name in enumerate(sorted(p_values, key=p_values.__getitem__)):
        highest = max(highest, (len(p_values) - rank) * p_values[name])
        corrected[name] = min(highest, 1.0)
    return corrected


def replicates_needed(comparisons: int) -> int:
    """With fewer, even a method that wins every time stays above ALPHA: p is at least 2 / 2^n."""
    return math.ceil(math.log2(2 * comparisons / ALPHA))
