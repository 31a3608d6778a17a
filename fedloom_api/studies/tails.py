"""How one run's score is spread over its sites, and above all how the worst-served ones fare."""

import math
from collections.abc import Sequence
from statistics import fmean, median, pstdev

import numpy as np

from fedloom.scores import Score


def describe(values: Sequence[float], score: Score) -> dict[str, float | None]:
    """`p10` is the value that a tenth of the sites are worse than: for a loss, the 90th percentile.

    Jain's index is 1 when all sites are equal, however bad they are, and has no value at all zeros.
    """
    is_loss = score.sign < 0
    worst_first = sorted(values, reverse=is_loss)
    squares = math.fsum(value**2 for value in values)
    return {
        "mean": fmean(values),
        "median": median(values),
        "p10": float(np.percentile(values, 90 if is_loss else 10)),
        "worst_tenth": fmean(worst_first[: math.ceil(len(values) / 10)]),
        "worst": worst_first[0],
        "spread": pstdev(values),
        "jain": math.fsum(values) ** 2 / (len(values) * squares) if squares else None,
    }
