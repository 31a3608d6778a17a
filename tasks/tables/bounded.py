"""What one row adds to each of a private job's sums over a table. Its norm is at most 1."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from fedloom.recipe import TaskSettings
from fedloom.recipe.table import Variable
from tasks.tables.design import INTERVALS, exposures, interval_of, scale_of
from tasks.tables.frame import Floats, Frame
from tasks.tables.likelihoods import response, row_parts

_POWERS = 2.0 ** np.arange(-20, 41)
# A cell for each power of two and sign, and between them one for what is next to zero.
MAGNITUDE_EDGES: Floats = np.concatenate([-_POWERS[::-1], _POWERS])
BINS = 16

_OF_GRADIENT, _OF_INFORMATION = 0.92, 0.39  # of the norm


def one_of_each(cells: Sequence[Floats], sizes: Sequence[int]) -> Any:
    """For each row, a mark in one cell of each list. NaN is in none."""
    places = np.column_stack(cells) + np.cumsum([0, *sizes[:-1]])
    rows, lists = np.nonzero(~np.isnan(places))
    marks = np.full(len(rows), len(sizes) ** -0.5), (rows, places[rows, lists].astype(int))
    return sparse.csr_array(marks, shape=(len(places), sum(sizes)))


def magnitude_marks(frame: Frame, names: Sequence[str], outcome: Sequence[str]) -> Any:
    """A model can do without a feature's range, but not the outcome's, which gets more weight."""
    size, cells = len(MAGNITUDE_EDGES) + 1, [cell_of(frame[n], MAGNITUDE_EDGES) for n in names]
    shares = np.array([max(len(names) / 3, 1) if name in outcome else 1 for name in names])
    weights = np.repeat(np.sqrt(shares / shares.mean()), size)
    return one_of_each(cells, [size] * len(names)) @ sparse.diags_array(weights)


def cell_of(values: Floats, edges: Floats, missing: float = np.nan) -> Floats:
    """A cell reaches from its edge up to the next. The first and the last have no end."""
    return np.where(np.isnan(values), missing, np.searchsorted(edges, values, "right"))


def histogram_sizes(variables: Sequence[Variable]) -> list[int]:
    """A cell that counts all rows, and then each variable's. Its last has the missing values."""
    return [1, *(len(one.levels) + 1 if one.is_category else BINS + 3 for one in variables)]


def histogram_marks(frame: Frame, variables: Sequence[Variable], ranges: Floats) -> Any:
    """`ranges` has a line for each variable, which a category ignores."""
    cells = [
        np.nan_to_num(frame[one.name], nan=len(one.levels))
        if one.is_category
        else cell_of(frame[one.name], bin_edges(*own), BINS + 2)
        for one, own in zip(variables, ranges, strict=True)
    ]
    return one_of_each([np.zeros(len(frame)), *cells], histogram_sizes(variables))


def bin_edges(low: float, high: float) -> Floats:
    """`high` itself is in the last bin."""
    return np.append(np.linspace(low, high, BINS + 1)[:-1], np.nextafter(high, np.inf))


def moment_values(frame: Frame, names: Sequence[str], ranges: Floats) -> Floats:
    """Each value's place in its range, from -1 to 1, and then the squares of those."""
    (low, high), values = ranges.T, np.column_stack([frame[name] for name in names])
    places = np.nan_to_num((2 * values - low - high) / (high - low)).clip(-1, 1)
    return np.asarray(np.hstack([places, places**2]) / math.sqrt(2 * len(names)))


@dataclass(frozen=True)
class BoundedNewton:
    """A row far from the mean weighs less, as in Mallows's estimator, which adds no bias.

    A residual is cut as in Huber's. Cox's likelihood has no term for a row alone, so it gives way
    to a hazard that is constant within intervals, each with an intercept.
    """

    task: TaskSettings
    inputs: int

    @property
    def intercepts(self) -> int:
        return INTERVALS if self.task.model == "cox" else 1

    @property
    def size(self) -> int:
        return self.intercepts + self.inputs

    @property
    def units(self) -> Floats:
        """What 1 stands for in each cell: the gradient's, and then the information's upper half."""
        residual, curvature = self._bounds
        gradient = residual * self._reach / _OF_GRADIENT
        information = curvature * self._reach**2 / _OF_INFORMATION
        return np.repeat([gradient, information], [self.size, self.size * (self.size + 1) // 2])

    def values(self, frame: Frame, inputs: Floats, weights: Floats) -> Floats:
        count, most = self.intercepts, self._bounds[0]
        sums = weights[:count] + (inputs @ weights[count:])[:, None]
        if self.task.model == "cox":
            time, event = (frame[name] for name in self.task.outcome)
            at_risk, happened = exposures(time / interval_of(self.task), event)
            curvatures = at_risk * np.exp(sums.clip(max=10))
            residuals = happened - curvatures
        else:
            outcome = response(frame, self.task)[:, None]
            _, residuals, curvatures = row_parts(self.task.model, sums, outcome)
        far = np.maximum(np.sqrt(1 + (inputs**2).sum(axis=1, keepdims=True)) / self._reach, 1)
        residuals /= far * np.maximum(abs(residuals.sum(axis=1, keepdims=True)) / most, 1)
        gradient = np.hstack([residuals, residuals.sum(axis=1, keepdims=True) * inputs])
        information = _outer_products(curvatures / far, inputs)
        parts = np.split(np.hstack([gradient, information]) / self.units, [self.size], axis=1)
        return np.hstack(list(map(_at_most, parts, (_OF_GRADIENT, _OF_INFORMATION))))

    @property
    def _reach(self) -> float:
        """The norm of a usual row."""
        return math.sqrt(1 + len(self.task.features) + self.task.site_intercepts)

    @property
    def _bounds(self) -> tuple[float, float]:
        """Of a residual and of a curvature."""
        mean, deviation = scale_of(self.task, self.task.outcome[0])
        usual = {"linear": (1.5, 1.0), "logistic": (1.0, 0.25), "cox": (1.5, 1.0)}
        return usual.get(self.task.model, (2.5 * deviation, 2 * max(mean, deviation)))


def _outer_products(curvatures: Floats, inputs: Floats) -> Floats:
    """The upper half of each row's information, whose first lines are the intercepts'."""
    count, rows = curvatures.shape[1], len(inputs)
    lines = [
        curvatures[:, [n]] * np.hstack([np.tile(np.eye(count)[n, n:], (rows, 1)), inputs])
        for n in range(count)
    ]
    upper, lower = np.triu_indices(inputs.shape[1])
    return np.hstack(
        [*lines, curvatures.sum(axis=1)[:, None] * inputs[:, upper] * inputs[:, lower]]
    )


def _at_most(rows: Floats, norm: float) -> Floats:
    found: Floats = rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True) / norm, 1)
    return found
