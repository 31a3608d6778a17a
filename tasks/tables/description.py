"""What a site adds to a description of the cohort: ranks for the quartiles, and counts by cell."""

import numpy as np

from fedloom.recipe.table import Variable, numbers_in
from fedloom.tensors.exact_sums import Sums
from tasks.tables.bounded import cell_of
from tasks.tables.frame import Floats, Frame
from tasks.tables.small_cells import blurred, rests_on_few, shown_tally

QUARTILES = {"q25": 0.25, "median": 0.5, "q75": 0.75}
FIGURES = ("mean", "std", *QUARTILES)
RANKS = 2 * len(QUARTILES)  # a quartile lies between two rows
PARTS = 128  # that one exchange cuts the span around a rank into
MOST_EDGES = 24  # of a histogram


def marks_in(spans: Floats) -> Floats:
    """The upper end of each part of each span."""
    return np.linspace(spans[..., 0], spans[..., 1], PARTS + 1, axis=-1)[..., 1:]


def rank_sums(frame: Frame, spans: Floats, least: int = 1) -> Sums:
    """The rows up to each mark. `spans` has one for each number and rank."""
    counts = np.zeros((len(spans), RANKS, PARTS), int)
    for place, name in enumerate(numbers_in(frame.variables)):
        values = np.sort(blurred(frame[name], frame.units, least))
        counts[place] = np.searchsorted(values, marks_in(spans[place]), "right")
    return {"ranks": counts}


def cell_sums(frame: Frame, edges: Floats, least: int = 1) -> Sums:
    """For each variable, the rows and units in each level or bin, and then without a value."""
    sums = {}
    for place, one in enumerate(frame.variables):
        values = frame[one.name]
        if not (one.is_category or np.isin(values[~np.isnan(values)], (0, 1)).all()):
            values = blurred(values, frame.units, least)
        cells, size = _cells(one, values, edges[place])
        missing = frame.tally(np.where(np.isnan(frame[one.name]), 0, np.nan), 1)
        sums[str(place)] = np.hstack([shown_tally(frame, cells, size, least), missing])
    return sums


def own_figures(frame: Frame, edges: Floats, least: int) -> dict[str, list[float | None]]:
    """By variable: the rows in each cell, then the `FIGURES`. None for what is hidden."""
    found = {}
    for place, one in enumerate(frame.variables):
        values = frame[one.name]
        cells, size = _cells(one, values, edges[place])
        counts = shown_tally(frame, np.nan_to_num(cells, nan=size), size + 1, least, size)[0]
        present, figures = values[~np.isnan(values)], [np.nan] * len(FIGURES)
        if len(present) > 1 and not (one.is_category or rests_on_few(frame, values, least)):
            quartiles = np.quantile(present, list(QUARTILES.values()))
            figures = [present.mean(), present.std(ddof=1), *quartiles]
        found[one.name] = [None if np.isnan(x) else float(x) for x in (*counts, *figures)]
    return found


def _cells(one: Variable, values: Floats, edges: Floats) -> tuple[Floats, int]:
    """`edges` is filled up with infinity."""
    if one.is_category:
        return values, len(one.levels)
    return cell_of(values, edges), int(np.isfinite(edges).sum()) + 1
