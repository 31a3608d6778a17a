"""The table of counts that a classifier's clinical scores are read from.

For each label it has a confusion table, and histograms of the label's probability among the rows
without it and with it. Tables add up, so they can be masked and noised.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import numpy as np

from fedloom.privacy.noisy_means import CLEAR_OF_NOISE
from fedloom.scores import MACRO_F1, SUM
from fedloom.scores.clinical import COUNTS, ByLabel
from fedloom.scores.curves import FIGURES, OF_CURVES, Array

# Of shape (rows, 3, labels): each label's probability, whether the row has it, and if it got it.
Verdicts = Array

# Every cell gets noise, so a private histogram has few. A rare label's rows are in the first ones.
_COARSE: Array = np.array([0, 1, 2, 5, *range(10, 91, 10), 95, 98, 99, 100]) / 100
_FINE_BINS = 4000  # of each kind, shared among the labels
_LOGIT_RANGE = 16
_DECISIONS = np.arange(2.0)


@dataclass(frozen=True)
class Layout:
    labels: int
    positive: int | None
    is_noised: bool

    @classmethod
    def of(cls, score: ByLabel, is_noised: bool = False) -> Self:
        return cls(score.labels, score.positive, is_noised)

    @property
    def curves(self) -> Sequence[int]:
        """The labels that have one."""
        return range(self.labels) if self.positive is None else [self.positive]

    @cached_property
    def edges(self) -> Array:
        """Even in the probability for calibration, and in its logit for a confident model."""
        if self.is_noised:
            return _COARSE
        bins = 100 * max(_FINE_BINS // 100 // max(len(self.curves), 1), 2)
        logits = np.linspace(-_LOGIT_RANGE, _LOGIT_RANGE, bins)
        edges: Array = np.concatenate([np.arange(bins + 1) / bins, 1 / (1 + np.exp(-logits))])
        return np.sort(edges)

    @property
    def size(self) -> int:
        return 4 * self.labels + len(self.curves) * 2 * (len(self.edges) - 1)

    @property
    def row_norm(self) -> float:
        return math.sqrt(self.labels + len(self.curves))

    def count(self, rows: Verdicts, units: Sequence[Hashable] = (), least: int = 1) -> Array:
        """No bin of a histogram rests on fewer than the `least` units."""
        chances, held, given = np.moveaxis(np.nan_to_num(rows), 1, 0)
        cells = [(4 * np.arange(self.labels) + 2 * held + given).ravel()]
        bins = len(self.edges) - 1
        for place, label in enumerate(self.curves):
            own = _blurred(chances[:, label], units, least) if least > 1 else chances[:, label]
            start = 4 * self.labels + (2 * place + held[:, label]) * bins
            cells.append(start + self.edges[1:-1].searchsorted(own))
        return np.bincount(np.concatenate(cells).astype(int), minlength=self.size).astype(float)

    def unpacked(self, pairs: Sequence[float]) -> Array:
        """Undoes `packed`. A cell that the table does not have is passed over."""
        places, counts = np.array(pairs[: len(pairs) // 2 * 2]).reshape(-1, 2).T
        known = (places >= 0) & (places < self.size)
        return np.bincount(places[known].astype(int), counts[known], self.size).astype(float)


@dataclass(frozen=True)
class Table:
    confusion: Array  # (labels, 2, 2)
    curves: dict[int, tuple[Array, Array]]  # by label: counts, and their probabilities
    noise: float = 0.0  # in each cell

    @classmethod
    def of_cells(cls, layout: Layout, cells: Array, noise: float = 0.0) -> Self:
        confusion, rest = np.split(cells, [4 * layout.labels])
        middles = (layout.edges[:-1] + layout.edges[1:]) / 2
        curves = {}
        for label, counts in zip(layout.curves, rest.reshape(-1, 2, len(middles)), strict=True):
            used = counts.any(axis=0)
            curves[label] = counts[:, used], middles[used]
        return cls(confusion.reshape(-1, 2, 2), curves, noise)

    @classmethod
    def of_rows(cls, layout: Layout, rows: Verdicts) -> Self:
        """With a cell for each probability, so that its figures are exact."""
        curves = {}
        for label in layout.curves:
            chances, places = np.unique(rows[:, 0, label], return_inverse=True)
            cells = places + len(chances) * rows[:, 1, label].astype(int)
            counts = np.bincount(cells, minlength=2 * len(chances)).astype(float)
            curves[label] = counts.reshape(2, -1), chances
        return cls(layout.count(rows)[: 4 * layout.labels].reshape(-1, 2, 2), curves)

    def figure(self, name: str) -> float | None:
        """None if no label gives one, or if the noise drowns any."""
        found = [FIGURES[name](*part) for _, part in self.parts(name)]
        return min(max(fmean(found), 0.0), 1.0) if found else None

    def parts(self, name: str) -> list[tuple[int, tuple[Array, Array]]]:
        """By label, the counts behind a figure."""
        labels = range(len(self.confusion)) if name == MACRO_F1.name else self.curves
        every = [
            (n, self.curves[n] if name in OF_CURVES else (self.confusion[n], _DECISIONS))
            for n in labels
        ]
        clear = [(n, part) for n, part in every if self._is_clear(name, part[0])]
        return [] if self.noise and len(clear) < len(every) else clear

    def _is_clear(self, name: str, counts: Array) -> bool:
        floor = CLEAR_OF_NOISE * self.noise * math.sqrt(counts.shape[-1])
        has_without, has_with = counts.sum(axis=-1) > floor
        if len(self.curves) == 1 and name in ("specificity", "calibration_error"):
            return bool(has_without or (has_with and name == "calibration_error"))
        return bool(has_with and (has_without or name not in ("auroc", "auprc", "specificity")))


def corrected(name: str, figure: float, shift: float) -> float:
    """A pooled figure, by the mean `shift` from the sites' own tables to their exact figures.

    Rows of two sites tie less often than those of one, so an AUROC has lost less than that.
    """
    return min(max(figure + shift * (0.75 if name == "auroc" else 1), 0.0), 1.0)


def packed(cells: Array) -> list[float]:
    """Each cell that is not empty, as its place and its count."""
    return [float(x) for place in cells.nonzero()[0] for x in (place, cells[place])]


def coarsened(fine: Layout, cells: Array) -> Array:
    """An exact table in the cells of a noised one."""
    confusion, rest = np.split(cells, [4 * fine.labels])
    starts = fine.edges.searchsorted(_COARSE[:-1])
    merged = np.add.reduceat(rest.reshape(-1, len(fine.edges) - 1), starts, axis=1)
    return np.concatenate([confusion, merged.ravel()])


def with_noisy_table(
    figures: dict[str, Any], scores: Sequence[ByLabel], cells: list[float] | None, noise: float
) -> dict[str, Any]:
    """Adds to the fields of `Scores`. `noise` is that of the vector in which a row has norm 1."""
    if cells is None or not scores:
        return figures
    layout = Layout.of(scores[0], is_noised=True)
    table = Table.of_cells(layout, np.array(cells), noise * layout.row_norm)
    found = {name: one for name in map(str, scores) if (one := table.figure(name)) is not None}
    return figures | {
        "means": figures["means"] | found,
        "deviations": figures["deviations"] | {SUM + COUNTS: table.noise},
        "sums": (figures["sums"] or {}) | {COUNTS: cells},
    }


def brier(rows: Verdicts, is_summed: bool) -> list[float]:
    """scikit-learn sums it over three labels or more that exclude each other."""
    errors = np.square(rows[:, 0] - rows[:, 1])
    return list(map(float, errors.sum(axis=1) if is_summed else errors.mean(axis=1)))


def _blurred(chances: Array, units: Sequence[Hashable], least: int) -> Array:
    """Each is the mean of its neighbours', or whoever has a record could look its label up."""
    blurred = np.empty_like(chances)
    for run in _runs(chances.argsort(kind="stable").tolist(), units, least):
        blurred[run] = chances[run].mean()
    return blurred


def _runs(order: list[int], units: Sequence[Hashable], least: int) -> Iterator[list[int]]:
    """Of at least so many units each. The rest joins the run of the lowest probabilities."""
    full: list[int] = []
    run: list[int] = []
    held: set[Hashable] = set()
    for row in reversed(order):
        run.append(row)
        held.add(units[row])
        if len(held) >= least:
            yield from filter(None, [full])
            full, run, held = run, [], set()
    yield full + run
