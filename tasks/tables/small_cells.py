"""Which counts are hidden, so that no small one shows and no total gives one away."""

from typing import Any

import numpy as np

from tasks.tables.frame import Floats, Frame, Marks


def is_small(counts: Any, least: int) -> Any:
    """A count that is not known may be small."""
    return np.isnan(counts) | ((counts > 0) & (counts < least))


def hidden_in_line(counts: Floats, least: int, spared: int | None = None) -> Marks:
    """For counts whose total is known: the small ones, and the next smallest until they blur.

    The cell `spared` is the last to be hidden for another's sake.
    """
    hidden: Marks = is_small(counts, least)
    others = [n for n in np.argsort(counts, kind="stable") if counts[n] >= least]
    for cell in sorted(others, key=lambda n: n == spared) if hidden.any() else ():
        if hidden.sum() > 1 and not counts[hidden].sum() < least:
            break
        hidden[cell] = True
    return hidden


def hidden_in_table(
    counts: Floats, sizes: Floats, totals: Floats, hidden_totals: Marks, least: int
) -> Marks:
    """For counts by site and cell, beside each site's size and each cell's total.

    What is hidden is a rectangle, each of whose lines holds none or at least `least`. Any count in
    it can then be moved by that much with all totals unchanged.
    """
    small = is_small(counts, least)
    sites, cells = small.any(axis=1) | hidden_totals.any(), small.any(axis=0) | hidden_totals
    while cells.any():
        shown = np.where(np.outer(sites, cells), 0, counts)
        by_site = (sizes - shown.sum(axis=1))[sites]
        by_cell = np.where(hidden_totals, least, totals - shown.sum(axis=0))[cells]
        if not sites.all() and (is_small(by_cell, least).any() or np.count_nonzero(by_site) < 2):
            sites[_smallest(np.where(sites, np.nan, counts[:, cells].sum(axis=1)))] = True
        elif not cells.all() and (is_small(by_site, least).any() or np.count_nonzero(by_cell) < 2):
            held = np.where(cells, np.nan, counts[sites].sum(axis=0))
            held[-1] *= sizes.sum() + 1  # the missing values go last
            cells[_smallest(held)] = True
        else:
            break
    return np.outer(sites, cells)


def shown_tally(
    frame: Frame, cells: Floats, size: int, least: int, spared: int | None = None
) -> Floats:
    """`Frame.tally`, with NaN for each cell that must be hidden."""
    counts = frame.tally(cells, size)
    return np.where(hidden_in_line(counts[1], least, spared), np.nan, counts)


def rests_on_few(frame: Frame, values: Floats, least: int) -> bool:
    """Whether a sum of them would: as few have one, or few differ from the rest."""
    present = ~np.isnan(values)
    if least == 1 or not present.any():
        return False
    differing = present & (values != np.quantile(values[present], 0.5, method="lower"))
    return any(0 < frame.units_in(rows) < least for rows in (present, differing))


def blurred(values: Floats, units: Any, least: int) -> Floats:
    """Neighbouring values become their middle one, until each is that of `least` units.

    All are NaN if there are too few.
    """
    if least == 1:
        return values
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]
    ends, seen = [0], set()
    for place, unit in enumerate(units[order].tolist(), start=1):
        seen.add(unit)
        if len(seen) == least:
            ends.append(place)
            seen.clear()
    found = np.full(len(values), np.nan)
    if ends[1:]:
        edges = np.array([*ends[:-1], len(order)])
        found[order] = np.repeat(values[order[(edges[:-1] + edges[1:]) // 2]], np.diff(edges))
    return found


def _smallest(counts: Floats) -> int:
    """Of those that are not NaN, and if possible not zero."""
    return int(np.nanargmin(np.where(counts == 0, np.finfo(float).max, counts)))
