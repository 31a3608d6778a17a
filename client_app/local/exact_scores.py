"""Means over rows, with standard errors that count a patient's rows as one draw."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean

from fedloom.messages import Scores
from fedloom.scores import UNITS


def mean_scores(
    values: Mapping[str, Sequence[float]], units: Sequence[Hashable], **others: float
) -> Scores:
    """`values` has a column for each score, and `units` has each row's unit."""
    means = {name: fmean(column) for name, column in values.items()}
    errors: dict[str, float] = {UNITS: len(set(units))}
    if errors[UNITS] > 1:
        errors |= {name: _standard_error(column, units) for name, column in values.items()}
    return Scores(rows=len(units), means=means | others, errors=errors)


def part_scores(
    values: Mapping[str, Sequence[float]], units: Sequence[Hashable], names: Sequence[str]
) -> dict[str, Scores]:
    """`names` has each row's part, or "" for none."""
    scores = {}
    for name in sorted(set(names) - {""}):
        rows = [row for row, own in enumerate(names) if own == name]
        columns = {score: [column[row] for row in rows] for score, column in values.items()}
        scores[name] = mean_scores(columns, [units[row] for row in rows])
    return scores


def _standard_error(column: Sequence[float], units: Sequence[Hashable]) -> float:
    """Cluster-robust (Liang and Zeger, 1986). With one row a unit, it is the usual one."""
    mean, residuals = fmean(column), defaultdict[Hashable, float](float)
    for value, unit in zip(column, units, strict=True):
        residuals[unit] += value - mean
    count = len(residuals)
    return math.hypot(*residuals.values()) * math.sqrt(count / (count - 1)) / len(column)
