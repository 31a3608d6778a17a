"""A cohort's description as it may be shown: without small cells, and as statistics.csv."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedloom.recipe.table import Variable
from fedloom.report.spreadsheets import as_csv
from fedloom.storage.files import write_atomically
from tasks.data.tables.values import as_date
from tasks.tables.description import FIGURES
from tasks.tables.frame import Floats
from tasks.tables.small_cells import hidden_in_line, hidden_in_table, is_small

_BINARY = ["0", "1"]


@dataclass(frozen=True)
class Figures:
    """Of one column, at one site or at all. NaN stands for what is hidden."""

    rows: int
    counts: Floats  # in each level or bin, and last without a value
    values: Floats  # the `FIGURES`

    @classmethod
    def of_line(cls, rows: int, line: Sequence[float | None]) -> Self:
        return cls(rows, *np.split(np.array(line, float), [-len(FIGURES)]))

    @property
    def has_values(self) -> bool:
        return not np.isnan(self.values[0])

    def without_values(self) -> Self:
        return replace(self, values=np.full(len(FIGURES), np.nan))


@dataclass(frozen=True)
class Column:
    name: str
    kind: str
    cells: list[str]
    whole: Figures
    sites: Mapping[str, Figures]

    @property
    def has_values(self) -> bool:
        return bool(self.whole.counts[:-1].any())

    def as_json(self) -> dict[str, Any]:
        """Without the cells that are empty everywhere."""
        kept = np.flatnonzero(self.whole.counts[:-1])
        kind = "binary" if self.kind != "category" and self.cells == _BINARY else self.kind

        def plain(own: Figures) -> dict[str, Any]:
            counts = [None if np.isnan(n) else int(n) for n in own.counts[[*kept, -1]]]
            missing = counts.pop()
            found = {"count": None if missing is None else max(own.rows - missing, 0)}
            values = [None if np.isnan(x) else float(x) for x in own.values]
            figures = dict(zip(FIGURES, values, strict=True)) if kind != "category" else {}
            return found | {"missing": missing, **figures, "cells": counts}

        return {
            "name": self.name,
            "kind": kind,
            "cells": [self.cells[n] for n in kept],
            "all": plain(self.whole),
            "sites": {site: plain(own) for site, own in self.sites.items()},
        }


def cell_names(variable: Variable, edges: Floats, is_binary: bool = False) -> list[str]:
    if variable.is_category or is_binary:
        return list(variable.levels or _BINARY)
    ends = [as_date(x) if variable.kind == "date" else f"{x:.12g}" for x in edges[edges < np.inf]]
    between = [f"{low} to under {high}" if low != high else low for low, high in pairwise(ends)]
    return [
        f"under {ends[0]}",
        *between,
        f"{'over' if ends[-1:] == ends[-2:-1] else 'from'} {ends[-1]}",
    ]


def suppressed(column: Column, units: Floats, least: int) -> Column:
    """`units` has the patients behind each of the whole's counts."""
    whole, sites = column.whole, list(column.sites.values())
    hidden_totals = hidden_in_line(units, least, spared=len(units) - 1)
    lines = np.array([own.counts for own in sites]).reshape(-1, len(units))
    sizes = [own.rows for own in sites]
    # The sites that show nothing are one more line, which the totals would give away.
    lines = np.vstack([lines, np.where(hidden_totals, np.nan, whole.counts) - lines.sum(axis=0)])
    sizes.append(whole.rows - sum(sizes))
    if not sizes[-1]:
        lines, sizes = lines[:-1], sizes[:-1]
    hidden = hidden_in_table(lines, np.array(sizes), whole.counts, hidden_totals, least)

    # With few values, a mean and a deviation are counts by another name.
    has_few = np.count_nonzero(units[:-1]) <= 3 or _are_small_whole_numbers(whole)

    def shown(own: Figures, gaps: Any) -> Figures:
        own = replace(own, counts=np.where(gaps, np.nan, own.counts))
        if has_few and gaps[:-1].any():
            return own.without_values()
        return replace(own, values=_rounded(own.values)) if gaps[-1] and own.has_values else own

    filled = np.nan_to_num(units[:-1])
    is_thin = is_small(np.array([filled.sum(), filled.sum() - filled.max()]), least).any()
    whole = shown(whole.without_values() if is_thin else whole, hidden_totals)
    found = dict(zip(column.sites, map(shown, sites, hidden), strict=False))
    present = np.array(sizes) - lines[:, -1]
    lacking = [n for n, own in enumerate(found.values()) if not own.has_values and present[n] != 0]
    lacking += [-1] * bool(len(lines) > len(found) and present[-1] != 0)
    is_given_away = len(lacking) == 1 and (lacking != [-1] or is_small(present[-1], least))
    showing = [site for site, own in found.items() if own.has_values]
    for site in sorted(showing, key=lambda site: found[site].rows):
        if is_given_away or not whole.has_values:  # by the whole's mean less the others'
            found[site], is_given_away = found[site].without_values(), False
    return replace(column, whole=whole, sites=found)


def write_statistics(path: Path, statistics: Mapping[str, Any]) -> None:
    sizes = {"": statistics["rows"], **statistics.get("sites", {})}
    lines = [("", "rows", rows, site) for site, rows in sizes.items()]
    lines += [("", "noise", statistics["noise"], "")] if "noise" in statistics else []
    for site in sizes:
        for column in statistics["columns"]:
            if own := column["sites"].get(site) if site else column["all"]:
                lines += [(*line, site) for line in _lines(column, own)]
    header = ("column", "statistic", "value", "site")
    write_atomically(path, as_csv(header, [dict(zip(header, one, strict=True)) for one in lines]))


def _lines(column: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[tuple[str, str, Any]]:
    name, kind = column["name"], column["kind"]
    for statistic, value in own.items():
        is_day = (
            kind == "date" and statistic in FIGURES and statistic != "std" and value is not None
        )
        if statistic != "cells":
            yield name, statistic, as_date(value) if is_day else value
    for cell, count in zip(column["cells"], own["cells"], strict=True):
        is_level = kind in ("category", "binary")
        yield (f"{name}={cell}", "count", count) if is_level else (name, f"count {cell}", count)


def _are_small_whole_numbers(whole: Figures) -> bool:
    """As grades are. Told by their sum and their sum of squares."""
    count, (mean, deviation) = whole.rows - whole.counts[-1], whole.values[:2]
    rest = mean % 1
    sums = np.array([count * rest, (count - 1) * deviation**2 + count * rest**2])
    return bool(deviation < 3 and np.allclose(sums, sums.round(), rtol=0, atol=1e-4))


def _rounded(values: Floats) -> Floats:
    """An exact mean of whole numbers has their count as its denominator."""
    digits = 1 - math.floor(math.log10(values[1])) if values[1] else 15
    return np.append([round(x, digits) for x in values[:2].tolist()], values[2:])
