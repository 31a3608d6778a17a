"""What a site adds to Kaplan-Meier curves and to a log-rank test."""

from collections.abc import Sequence

import numpy as np

from fedloom.recipe import TaskSettings
from fedloom.recipe.table import Variable
from fedloom.tensors.exact_sums import Sums
from tasks.tables.frame import Floats, Frame
from tasks.tables.small_cells import blurred


def levels_of(variable: Variable) -> Sequence[str]:
    """A number that parts the rows into groups is 0 or 1."""
    return variable.levels or ("0", "1")


def groupings(frame: Frame, names: Sequence[str]) -> list[tuple[Floats, int]]:
    """Each row's group, and the number of groups: first one for all rows, then by each name."""
    sizes = {one.name: len(levels_of(one)) for one in frame.variables}
    found = [
        (np.where(np.isin(frame[n], range(sizes[n])), frame[n], np.nan), sizes[n]) for n in names
    ]
    return [(np.zeros(len(frame)), 1), *found]


def curve_cells(groups: Floats, times: Floats, events: Floats, grid: Floats) -> Floats:
    """By group, then event, then the first time of the grid that the row does not outlast."""
    steps = np.where(np.isnan(times), np.nan, np.searchsorted(grid, times))
    return (2 * groups + events) * (len(grid) + 1) + steps


def curve_sums(
    frame: Frame, task: TaskSettings, names: Sequence[str], grid: Floats, least: int = 1
) -> Sums:
    """Times are blurred until `least` units share each.

    If a group has too few events or censored rows for that, all of its grouping is withheld:
    leaving out just those would bend its curve.
    """
    (times, events), sums = (frame[name] for name in task.outcome), {}
    for number, (groups, size) in enumerate(groupings(frame, names)):
        own = blurred_times(frame, times, 2 * groups + events, least)
        withheld = np.nan if np.isnan(own[~np.isnan(groups)]).any() else 0.0
        counts = frame.tally(curve_cells(groups, own, events, grid), 2 * size * (len(grid) + 1))
        sums[f"counts/{number}"] = counts[0].reshape(size, 2, -1) + withheld
        sums[f"log-rank/{number}"] = _log_rank(groups, size, times, events) + withheld
    return sums


def blurred_times(frame: Frame, times: Floats, kinds: Floats, least: int) -> Floats:
    found = np.full(len(times), np.nan)
    for rows in (kinds == kind for kind in np.unique(kinds)):
        found[rows] = blurred(times[rows], frame.units[rows], least)
    return found


def _log_rank(groups: Floats, size: int, times: Floats, events: Floats) -> Floats:
    """Each group's events less those expected at this site, and under them their covariance."""
    known = ~np.isnan(groups)
    moments, at = np.unique(-times[known], return_inverse=True)
    cells, shape = at * size + groups[known].astype(int), (len(moments), size)
    happened = np.bincount(cells, events[known], len(moments) * size).reshape(shape)
    at_risk = np.bincount(cells, minlength=len(moments) * size).reshape(shape).cumsum(axis=0)
    all_events, everyone = happened.sum(axis=1), at_risk.sum(axis=1)
    shares = at_risk / everyone[:, None]
    weighted = shares.T * all_events * (everyone - all_events) / np.maximum(everyone - 1, 1)
    covariance = np.diag(weighted.sum(axis=1)) - weighted @ shares
    return np.vstack([happened.sum(axis=0) - all_events @ shares, covariance])
