"""From a table's features to the numbers that a model reads."""

from collections.abc import Iterator

import numpy as np

from fedloom.recipe import TaskSettings
from fedloom.recipe.table import MLP, features_of
from fedloom.report.wording import round_step
from tasks.tables.frame import Floats, Frame

INTERVALS = 8  # of time, in each of which a survival model's hazard is constant
_FARTHEST = 6.0  # in deviations: a network's input stops here, so that one typo cannot rule it

Term = tuple[str, str | None]  # a column, and for a category one of its levels


def terms_of(task: TaskSettings) -> list[Term]:
    """A regression's: each level but the first is set against that one."""
    return [
        (one.name, level)
        for one in features_of(task)
        for level in (one.levels[1:] if one.is_category else [None])
    ]


def design(frame: Frame, task: TaskSettings) -> Floats:
    """A row for each of the frame's. A regression's must be complete."""
    columns = list((_with_gaps if task.model == MLP else _of_terms)(frame, task))
    return np.array(columns, float).reshape(len(columns), len(frame)).T


def standardised(frame: Frame, task: TaskSettings, name: str) -> Floats:
    mean, deviation = scale_of(task, name)
    return (frame[name] - mean) / deviation


def scale_of(task: TaskSettings, name: str) -> list[float]:
    return task.scales.get(name, [0.0, 1.0])


def interval_of(task: TaskSettings) -> float:
    """So that the intervals span nearly all follow-up. The last has no end."""
    mean, deviation = scale_of(task, task.outcome[0])
    return round_step((max(mean, 0) + 2 * deviation) / INTERVALS)


def exposures(times: Floats, events: Floats) -> tuple[Floats, Floats]:
    """By row and interval: the time at risk, and the event. `times` count intervals."""
    starts = np.arange(INTERVALS)
    at_risk = (times[:, None] - starts).clip(0, [*[1] * (INTERVALS - 1), np.inf])
    last = (np.ceil(times) - 1).clip(0, INTERVALS - 1)
    return at_risk, events[:, None] * (last[:, None] == starts)


def _of_terms(frame: Frame, task: TaskSettings) -> Iterator[Floats]:
    for one in features_of(task):
        if one.is_category:
            yield from (frame[one.name] == number for number in range(1, len(one.levels)))
        else:
            yield standardised(frame, task, one.name)


def _with_gaps(frame: Frame, task: TaskSettings) -> Iterator[Floats]:
    """A missing number is the mean, with a mark beside it. A missing category has no level."""
    for one in features_of(task):
        if one.is_category:
            yield from (frame[one.name] == number for number in range(len(one.levels)))
        else:
            yield np.nan_to_num(standardised(frame, task, one.name)).clip(-_FARTHEST, _FARTHEST)
            yield np.isnan(frame[one.name]).astype(float)
