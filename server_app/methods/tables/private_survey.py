"""A private job's survey. It closes in on each column's range, since noise grows with that.

First the values are counted by powers of two, then in even bins, and then their moments are taken
within the bins that hold rows.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from fedloom.errors import InputError
from fedloom.methods.tables import HISTOGRAMS, MAGNITUDES, MOMENTS, surveyed
from fedloom.recipe.table import Variable, numbers_in
from fedloom.report.wording import listed
from server_app.methods.tables.sums import Summing
from tasks.tables.bounded import BINS, MAGNITUDE_EDGES, histogram_sizes
from tasks.tables.frame import Floats

# In deviations of the noise: a count that is surely of rows, and one that is so beside another.
_SURE, _LIKELY = 4.5, 2.0

UNKNOWN_SCALE = [0.0, 1e30]  # under which a column is all but zero

Range = tuple[float, float]


@dataclass(frozen=True)
class NoisySurvey:
    units: float
    noise: float  # the deviation in each count
    counts: dict[str, Floats]  # in each level or bin, and then without a value
    edges: dict[str, Floats]  # of a number's bins
    lost: list[str]  # the numbers whose range could not be found
    moments: dict[str, list[float]] = field(default_factory=dict)  # mean, deviation, least one


def noisy_survey(summing: Summing, variables: Sequence[Variable]) -> NoisySurvey:
    recipe = summing.job.recipe
    variables = surveyed(recipe, variables)
    numbers = numbers_in(variables)
    ranges, lost = _ranges(summing, numbers)
    sizes, sent = histogram_sizes(variables), [ranges.get(one.name, (0, 1)) for one in variables]
    sums, noise = summing.noisy_total(
        HISTOGRAMS, "Counting the rows", sum(sizes), {"ranges": np.array(sent)}
    )
    [units], *parts, _ = np.split(sums * math.sqrt(len(sizes)), np.cumsum(sizes))
    counts = {one.name: part for one, part in zip(variables, parts, strict=True)}
    edges = {name: np.linspace(*ranges[name], BINS + 1) for name in numbers}
    found = NoisySurvey(float(units), noise * math.sqrt(len(sizes)), counts, edges, lost)
    if not numbers:
        return found
    held = [recipe.task.ranges.get(n) or _held(edges[n], counts[n], found.noise) for n in numbers]
    sums, _ = summing.noisy_total(
        MOMENTS, "Adding up the rows", 2 * len(numbers), {"ranges": np.array(held)}
    )
    totals = sums.reshape(2, -1).T * math.sqrt(2 * len(numbers))
    for name, (low, high), own in zip(numbers, held, totals, strict=True):
        gaps = counts[name][-1] * (counts[name][-1] > _LIKELY * found.noise)
        place, square = (own / max(units - gaps, 1)).clip((-1, 0), 1).tolist()
        half = (high - low) / 2
        spread = math.sqrt(max(square - place**2, 0))
        is_stated = name in recipe.task.ranges
        least = max((high - low) / 10, 0 if is_stated else _least_deviation(found, name))
        found.moments[name] = [low + half * (1 + place), half * spread, least]
    return found


def noisy_scales(
    summing: Summing, variables: Sequence[Variable]
) -> tuple[dict[str, list[float]], float]:
    """And about how many units there are."""
    found = noisy_survey(summing, variables)
    for name in set(found.lost).intersection(summing.job.recipe.task.outcome):
        raise InputError(
            f"Too few rows for privacy: the range of {name!r} is lost in the noise. Give its "
            "public bounds in task.ranges, bring more rows, or raise privacy.epsilon."
        )
    scales = {name: [mean, max(own, least)] for name, (mean, own, least) in found.moments.items()}
    return scales | dict.fromkeys(found.lost, UNKNOWN_SCALE), found.units


def _ranges(summing: Summing, numbers: Sequence[str]) -> tuple[dict[str, Range], list[str]]:
    ranges = {name: (low, high) for name, (low, high) in summing.job.recipe.task.ranges.items()}
    if not (sought := [name for name in numbers if name not in ranges]):
        return ranges, []
    size, lost = (len(MAGNITUDE_EDGES) + 1) * len(sought), []
    sums, noise = summing.noisy_total(MAGNITUDES, "Finding the columns' ranges", size)
    for name, counts in zip(sought, sums.reshape(len(sought), -1) / noise, strict=True):
        found = _range_in(counts[1:-1])
        lost += [name] * (found is None)
        ranges[name] = found or (0.0, 1.0)
    if lost:
        summing.job.warn(
            f"The range of {listed(lost)} is lost in the privacy noise, so nothing is learnt of "
            "them. Give public bounds in task.ranges, or bring more rows."
        )
    return ranges, lost


def _range_in(counts: Floats) -> Range | None:
    """Of the cells that stand out from the noise, in whose deviations they are counted."""
    zero = len(counts) // 2
    others = np.where(np.arange(len(counts)) == zero, 0, counts)  # zero has no neighbours
    # A column's values often spread over three cells, which together stand out better.
    joint = np.convolve(others, [3**-0.5] * 3, "same") * (others > 1)
    if not len(sure := np.flatnonzero(np.maximum(others, joint) >= _SURE)):
        return (0.0, 1.0) if counts[zero] >= _SURE else None
    first, last = int(sure[0]), int(sure[-1])
    while first > 0 and others[first - 1] > _LIKELY:
        first -= 1
    while last < len(others) - 1 and others[last + 1] > _LIKELY:
        last += 1
    ends = [*MAGNITUDE_EDGES[[first, last + 1]].tolist(), *[0.0] * int(counts[zero] > _LIKELY)]
    return min(ends), max(ends)


def _held(edges: Floats, counts: Floats, noise: float) -> Range:
    """With room for a tail, which is longer if rows lie beyond the bins."""
    step, span = edges[1] - edges[0], edges[-1] - edges[0]
    reach = np.array([edges[0] - span / 2, *edges, edges[-1] + span / 2])
    likely = np.flatnonzero(counts[:-1] >= min(1.25 * _LIKELY * noise, counts[:-1].max()))
    return float(reach[likely[0]] - step), float(reach[likely[-1] + 1] + step)


def _least_deviation(found: NoisySurvey, name: str) -> float:
    """To standardise by. Noise hides rare values, which too small a one would send far out."""
    low, high = map(float, found.edges[name][[0, -1]])
    farthest, unseen = max(abs(low), abs(high)), min(found.noise / max(found.units, 1), 1)
    if found.counts[name][[0, -2]].max() > 2 * _LIKELY * found.noise:  # many lie beyond the bins
        return farthest / 2
    if (low, high) in ((0, 1), (0, 2), (1, 2)):  # most likely a mark of 0 or 1
        return 0.5
    return farthest * math.sqrt(unseen) / 4
