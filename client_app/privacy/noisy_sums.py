"""The Gaussian mechanism over units, and the scores that are built from it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch

from client_app.privacy.randomness import with_noise
from fedloom.messages import Scores
from fedloom.privacy.budget import COUNT_WEIGHT, mean_bound
from fedloom.privacy.noisy_means import noisy_figures
from fedloom.scores import Mean, Ratio, Score
from fedloom.scores.by_label import Layout, with_noisy_table
from fedloom.scores.clinical import COUNTS, by_label, squared_norm
from fedloom.scores.histogram import Histogram


def clipped_sum(vectors: Iterable[torch.Tensor], size: int, bound: float) -> torch.Tensor:
    """The sum of one vector per unit, each scaled down to a norm of at most `bound`.

    A vector that is not finite counts as zero, since an error would tell of the unit.
    """
    total = torch.zeros(size, dtype=torch.float64)
    for vector in vectors:
        exact = vector.detach().to("cpu", torch.float64).view(size)
        norm = exact.norm().item()
        if math.isfinite(norm):
            total += exact * (bound / max(norm, bound))
    return total


def tally(choices: torch.Tensor, unit_sizes: Sequence[int], size: int) -> torch.Tensor:
    """How often each cell is among the rows' `choices`, in which -1 stands for none.

    A row counts once in a cell, and the rows of a unit share one row's weight. So with k choices
    a row, a unit adds a vector of norm at most sqrt(k).
    """
    rows = torch.tensor(unit_sizes, dtype=torch.long)
    weights = (1 / rows.double()).repeat_interleave(rows)[:, None].expand(choices.shape)
    cells = choices.sort(dim=1).values
    counted = cells >= 0
    counted[:, 1:] &= cells[:, 1:] != cells[:, :-1]
    return torch.zeros(size).double().index_add_(0, cells[counted], weights[counted])


def clipped_cells(units: Iterable[Sequence[Mapping[int, float]]], size: int) -> torch.Tensor:
    """A clipped sum with a bound of 1, for rows that each add to a few of very many cells.

    A unit adds the mean of its rows.
    """
    cells: list[int] = []
    values: list[float] = []
    for rows in units:
        own: dict[int, float] = defaultdict(float)
        for cell, value in chain.from_iterable(row.items() for row in rows):
            own[cell] += value / len(rows)
        norm = max(math.hypot(*own.values()), 1.0)
        cells += own
        values += [value / norm for value in own.values()]
    places = torch.tensor(cells, dtype=torch.long)
    return places.bincount(torch.tensor(values, dtype=torch.float64), size).double()


def commonest_label(units: Sequence[Sequence[Any]], labels: int, noise_multiplier: float) -> int:
    """Among the units' examples. With noise, the rows of a unit share one row's weight."""
    chosen = torch.tensor([row.label for unit in units for row in unit], dtype=torch.long)
    if not noise_multiplier:
        return int(chosen.bincount(minlength=labels).argmax())
    sizes = [len(unit) for unit in units]
    return int(with_noise(tally(chosen[:, None], sizes, labels), noise_multiplier).argmax())


class BoundedScores:
    """All of a job's scores through one noisy sum, in which each unit counts once.

    A unit's vector has a constant, which counts the units, then each mean mapped to [-1, 1], and
    then the cells of each ratio, histogram and table. All are averaged over the unit's rows, so its
    norm does not grow with their number.
    """

    def __init__(self, scores: Sequence[Score]) -> None:
        self._means = [score for score in scores if isinstance(score, Mean)]
        self._others = [score for score in scores if isinstance(score, Ratio | Histogram)]
        self._ceilings = torch.tensor([score.ceiling for score in self._means])
        self._sizes = [1, len(self._means), *(score.size for score in self._others)]
        self._by_label = by_label(scores)
        self._table = Layout.of(self._by_label[0], is_noised=True) if self._by_label else None
        self._sizes.append(self._table.size if self._table else 0)
        self.size = sum(self._sizes)
        self.bound = mean_bound(squared_norm(scores))

    def vector(self, values: Mapping[str, Any], rows: int) -> torch.Tensor:
        """From one unit's column of each score. A mean that is missing counts as the worst."""
        columns = [values.get(score.name) for score in self._means]
        table = [torch.as_tensor([torch.nan] * rows if c is None else c) for c in columns]
        shares = torch.stack(table, dim=1).double() / self._ceilings
        worst = torch.tensor([float(score.sign < 0) for score in self._means])
        shares = shares.where(~shares.isnan(), worst).clamp(0, 1)
        parts = [torch.tensor([COUNT_WEIGHT]), 2 * shares.mean(dim=0) - 1]
        for score in self._others:
            cells = score.bounded(c) if (c := values.get(score.name)) else [0.0] * score.size
            parts.append(torch.tensor(cells, dtype=torch.float64) / rows)
        if layout := self._table:
            verdicts = values.get(COUNTS)
            counts = np.zeros(layout.size) if verdicts is None else layout.count(verdicts)
            parts.append(torch.from_numpy(counts) / rows / layout.row_norm)
        return torch.cat(parts)

    def scores(self, total: torch.Tensor, noise_multiplier: float) -> Scores:
        """All of it follows from the noisy `total`."""
        count, centred, *cells, table = total.split(self._sizes)
        totals = dict[Score, Any](zip(self._means, centred.tolist(), strict=True))
        totals |= {score: own.tolist() for score, own in zip(self._others, cells, strict=True)}
        noise = noise_multiplier * self.bound
        figures = noisy_figures(count.item() / COUNT_WEIGHT, totals, noise)
        counts = (table * self._table.row_norm).tolist() if self._table else None
        return Scores(**with_noisy_table(figures, self._by_label, counts, noise))
