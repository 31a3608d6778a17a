"""A study's statistics: of one run's sites, of a partition, and of a method beside a baseline."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median, pstdev
from typing import Any

import numpy as np
from scipy import stats

from fedloom.scores import Score

ALPHA = 0.05

_DRAWS = 10_000  # of the bootstrap
_SIGN_FLIPS = 2**16  # all there are for 16 pairs; beyond that, a seeded sample


def describe(values: Sequence[float], score: Score) -> dict[str, float | None]:
    """A score over the sites. `p10` is the value that a tenth of them are worse than.

    Jain's index is 1 when all sites are equal, however bad they are, and has no value at all zeros.
    """
    is_lower = score.sign < 0
    worst_first = sorted(values, reverse=is_lower)
    squares = math.fsum(value**2 for value in values)
    return {
        "mean": fmean(values),
        "median": median(values),
        "p10": float(np.percentile(values, 90 if is_lower else 10)),
        "worst_tenth": fmean(worst_first[: math.ceil(len(values) / 10)]),
        "worst": worst_first[0],
        "spread": pstdev(values),
        "jain": math.fsum(values) ** 2 / (len(values) * squares) if squares else None,
    }


def heterogeneity(rows: Mapping[str, Mapping[str, int]]) -> dict[str, float] | None:
    """How unlike the sites are, each counting once, from their training rows by label if known."""
    labels = sorted({label for held in rows.values() for label, count in held.items() if count})
    if not labels:
        return None
    counts = np.array([[held.get(label, 0) for label in labels] for held in rows.values()])
    sizes = counts.sum(axis=1)
    shares = counts[sizes > 0] / sizes[sizes > 0, None]
    pooled = counts.sum(axis=0) / sizes.sum()
    bits = stats.entropy(shares, base=2, axis=1)
    mixed_bits = stats.entropy((shares + pooled) / 2, base=2, axis=1)
    divergence = mixed_bits - (bits + stats.entropy(pooled, base=2)) / 2
    return {
        "classes": len(labels),
        "label_entropy": float(bits.mean() / np.log2(len(labels))) if len(labels) > 1 else 0.0,
        "effective_classes": float(np.exp2(bits).mean()),
        "classes_present": float((shares > 0).mean()),
        "divergence": float(divergence.clip(0).mean()),
        "size_spread": float(stats.variation(sizes)),
    }


def compare(gains: Mapping[str, Sequence[float]]) -> dict[str, dict[str, Any]]:
    """Paired tests of several measures at once, as drawing the resamples is the slow part.

    `gains` has each replicate's difference, signed so that more is better.
    """
    # Rounded, so that a difference in the last digit of a sum is a tie.
    table = np.array(list(gains.values()), dtype=float).round(12)
    intervals, p = [None] * len(table), np.ones(len(table))
    if table.shape[1] > 1:
        common = {"statistic": np.mean, "axis": 1, "vectorized": True, "batch": 2048, "rng": 0}
        ends = stats.bootstrap((table,), n_resamples=_DRAWS, method="percentile", **common)
        intervals = np.transpose(ends.confidence_interval).tolist()
        p = stats.permutation_test(
            (table,), permutation_type="samples", n_resamples=_SIGN_FLIPS, **common
        ).pvalue
    return {
        name: {
            "gain": float(row.mean()),
            "interval": intervals[n],
            "effect_size": float(row.mean() / row.std(ddof=1)) if np.ptp(row) else None,  # d_z
            "win_rate": float((row > 0).mean()),  # a tie is no win
            "p": float(p[n]),  # two-sided, by sign flips
        }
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
