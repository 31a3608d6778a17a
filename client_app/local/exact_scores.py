"""Scores without noise, with standard errors that count a patient's rows as one draw."""

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from fedloom.messages import Scores
from fedloom.scores import UNITS, Ratio
from fedloom.scores.by_label import Layout, Table, packed
from fedloom.scores.clinical import COUNTS, by_label
from fedloom.scores.histogram import Histogram
from fedloom.scores.job import JobScores

Values = Mapping[str, Sequence[Any]]  # a column for each score


def exact_scores(
    scores: JobScores, values: Values, units: Sequence[Hashable], least: int = 1, **others: float
) -> Scores:
    """`units` has each row's unit, and `least` is the site's floor."""
    means, sums = dict[str, float](), {}
    errors: dict[str, float] = {UNITS: len(set(units))}
    for name, column in values.items():
        if name == COUNTS:
            rows, layout = np.array(column), Layout.of(by_label(scores.listed)[0])
            sums[name], table = (
                packed(layout.count(rows, units, least)),
                Table.of_rows(layout, rows),
            )
            figures = {own: table.figure(own) for own in map(str, by_label(scores.listed))}
            means |= {own: figure for own, figure in figures.items() if figure is not None}
        elif isinstance(score := scores[name], Ratio | Histogram):
            sums[name] = score.sums(column)
            if isinstance(score, Ratio):
                sums[name] += _products(score, column, units)
            if (figure := score.figure(sums[name])) is not None:
                means[name] = figure
        else:
            means[name] = fmean(column)
            if errors[UNITS] > 1:
                errors[name] = standard_error(column, units)
    return Scores(rows=len(units), means=means | others, errors=errors, sums=sums or None)


def part_scores(
    scores: JobScores,
    values: Values,
    units: Sequence[Hashable],
    names: Sequence[str],
) -> dict[str, Scores]:
    """`names` has each row's part, or "" for none."""
    found = {}
    for name in sorted(set(names) - {""}):
        rows = [row for row, own in enumerate(names) if own == name]
        columns = {score: [column[row] for row in rows] for score, column in values.items()}
        found[name] = exact_scores(scores, columns, [units[row] for row in rows])
    return found


def standard_error(column: Sequence[float], units: Sequence[Hashable]) -> float:
    """Cluster-robust (Liang and Zeger, 1986). With one row a unit, it is the usual one."""
    mean, residuals = fmean(column), defaultdict[Hashable, float](float)
    for value, unit in zip(column, units, strict=True):
        residuals[unit] += value - mean
    count = len(residuals)
    return math.hypot(*residuals.values()) * math.sqrt(count / (count - 1)) / len(column)


def _products(score: Ratio, column: Sequence[Any], units: Sequence[Hashable]) -> list[float]:
    """Of each unit's numerator and denominator. They give the error of a ratio over any sites."""
    rows = defaultdict(list)
    for value, unit in zip(column, units, strict=True):
        rows[unit].append(value)
    totals = list(map(score.sums, rows.values()))
    return [math.fsum(one[a] * one[b] for one in totals) for a, b in ((0, 0), (0, 1), (1, 1))]
