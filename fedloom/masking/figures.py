"""A report's losses, counts and scores as sums, and the report that those of a cohort give."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedloom.messages import Report, Scores, SplitCount
from fedloom.privacy.noisy_means import noise_in, noisy_figures
from fedloom.scores import SUM, UNITS, Ratio
from fedloom.scores.by_label import Layout, Table, corrected, packed, with_noisy_table
from fedloom.scores.clinical import COUNTS, ByLabel, by_label
from fedloom.scores.histogram import Histogram
from fedloom.scores.job import JobScores
from fedloom.tensors import prefixed, under

Sums = dict[str, list[float]]  # of one figure

BREAKDOWNS = ("languages", "subgroups")
TEST_SCORES = ("scores", *BREAKDOWNS)
_MEANS = ("train_loss", "validation_loss", "validation_score")  # in which each site counts once
_TOTALS = ("train_rows", "tokens", "train_seconds")
FIGURES = (*_MEANS, *_TOTALS, "splits", *TEST_SCORES)  # the fields of a report that are masked


def as_sums(report: Report, scores: JobScores) -> dict[str, Sums]:
    plain = {name: getattr(report, name) for name in (*_MEANS, *_TOTALS)}
    found: dict[str, Sums] = {name: {"": [one]} for name, one in plain.items() if one is not None}
    for split, count in (report.splits or {}).items():
        found[f"splits/{split}"] = {"": [count.rows, count.truncated]}
    if whole := report.scores:
        found["scores"] = (
            _noised_sums(whole, scores) if whole.deviations else _exact_sums(whole, scores)
        )
        for kind in BREAKDOWNS:
            parts: dict[str, Scores] = getattr(report, kind) or {}
            found |= {f"{kind}/{name}": _exact_sums(part, scores) for name, part in parts.items()}
            if sum(part.rows for part in parts.values()) < whole.rows:
                found[f"{kind}/"] = {}  # says that some rows are in no part
    return found


def as_report(sums: Mapping[str, Sums], sites: Mapping[str, int], scores: JobScores) -> Report:
    """`sites` has the number of them behind each figure."""

    def pooled(name: str) -> Scores:
        own = sums[name]
        return _noised(own, scores) if "variance" in own else _exact(own, sites[name], scores)

    fields: dict[str, Any] = {}
    for name, own in sums.items():
        kind, _, part = name.partition("/")
        if kind in _MEANS:
            fields[kind] = own[""][0] / sites[name]
        elif kind in _TOTALS:
            fields[kind] = own[""][0] if kind == "train_seconds" else round(own[""][0])
        elif kind == "splits":
            rows, truncated = map(round, own[""])
            fields.setdefault(kind, {})[part] = SplitCount(rows=rows, truncated=truncated)
        elif kind in BREAKDOWNS:
            fields.setdefault(kind, {})[part] = pooled(name)
        else:
            fields[kind] = pooled(name)
    return Report(**fields)


def _exact_sums(part: Scores, scores: JobScores) -> Sums:
    """For each mean: its sum, its sum of squares if units are of one size, and if that is known."""
    errors, cells = part.errors or {}, part.sums or {}
    units = errors.get(UNITS, part.rows)
    sums = {"count": [part.rows, units], **prefixed("cells/", cells)}
    read_from_table = by_label(scores.listed) if COUNTS in cells else []
    sums |= _table_sums(part, read_from_table)
    for name in part.means.keys() - cells.keys() - set(map(str, read_from_table)):
        mean, is_known = part.means[name], name in errors
        square = (units - 1) * errors[name] ** 2 + mean**2 if is_known else 0.0
        sums[f"mean/{name}"] = [part.rows * mean, part.rows * square, is_known]
    return dict(sorted(sums.items()))


def _table_sums(part: Scores, scores: list[ByLabel]) -> Sums:
    """With every cell, and for each score how far the table is from the exact figure."""
    if not (scores and part.sums):
        return {}
    layout = Layout.of(scores[0])
    cells = layout.unpacked(part.sums[COUNTS])
    table, sums = Table.of_cells(layout, cells), {f"cells/{COUNTS}": cells.tolist()}
    for name in map(str, scores):
        exact, rough = part.means.get(name), table.figure(name)
        shift = [0, 0] if exact is None or rough is None else [exact - rough, 1]
        sums[f"shift/{name}"] = [part.rows * one for one in shift]
    return sums


def _table_figures(sums: Sums, scores: list[ByLabel]) -> dict[str, float]:
    cells, found = np.round(sums[f"cells/{COUNTS}"]), {}
    table = Table.of_cells(Layout.of(scores[0]), cells)
    for name, (shift, rows) in under("shift/", sums).items():
        if (figure := table.figure(name)) is not None:
            found[name] = corrected(name, figure, shift / max(rows, 1))
    return found


def _exact(sums: Sums, sites: int, scores: JobScores) -> Scores:
    rows, units = map(round, sums["count"])
    means, errors, cells = {}, {UNITS: float(units)}, under("cells/", sums)
    for name, (total, squares, known) in under("mean/", sums).items():
        means[name] = mean = total / rows
        if round(known) == sites:
            errors[name] = math.sqrt(max(squares / rows - mean**2, 0) / (units - 1))
    if COUNTS in cells:
        means |= _table_figures(sums, by_label(scores.listed))
        cells[COUNTS] = packed(np.round(cells[COUNTS]))
    for name, own in cells.items():
        score = scores[name]
        if isinstance(score, Ratio | Histogram) and (figure := score.figure(own)) is not None:
            means[name] = figure
    ordered = {name: means[name] for name in scores.in_order(means)}
    return Scores(rows=rows, means=ordered, errors=errors, sums=cells or None)


def _noised_sums(part: Scores, scores: JobScores) -> Sums:
    noise = noise_in(part.means, part.deviations or {}, scores.loss)
    totals = prefixed("total/", {name: [one] for name, one in under(SUM, part.means).items()})
    sums = {"variance": [noise**2], **totals, **prefixed("cells/", part.sums or {})}
    return dict(sorted(sums.items()))


def _noised(sums: Sums, scores: JobScores) -> Scores:
    totals = {name: one for name, [one] in under("total/", sums).items()}
    counted, cells = totals.pop(UNITS), under("cells/", sums)
    table, noise = cells.pop(COUNTS, None), math.sqrt(sums["variance"][0])
    found = {scores[name]: totals.get(name, cells.get(name)) for name in [*totals, *cells]}
    figures = noisy_figures(counted, found, noise)
    return Scores(**with_noisy_table(figures, by_label(scores.listed), table, noise))
