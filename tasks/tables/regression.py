"""A regression's inputs and weights, as sites and coordinator both arrange them.

The weights are the intercept, those of the terms, and then those of all sites but the first. A Cox
model has no intercept, or with privacy one for each interval of time.
"""

from collections.abc import Sequence

import numpy as np
import torch

from fedloom.recipe import TaskSettings
from fedloom.tensors import Tensors
from fedloom.tensors.exact_sums import Sums
from tasks.tables.curves import blurred_times
from tasks.tables.design import design, exposures, interval_of
from tasks.tables.frame import Floats, Frame
from tasks.tables.outcomes import USUAL_LOG_HAZARD


def inputs_at(frame: Frame, task: TaskSettings, site: str, sites: Sequence[str]) -> Floats:
    """Without the intercept. `sites` have one of their own."""
    own = np.array([other == site for other in sites[1:]], float)
    return np.hstack([design(frame, task), np.tile(own, (len(frame), 1))])


def with_intercept(inputs: Floats, task: TaskSettings) -> Floats:
    return inputs if task.model == "cox" else np.hstack([np.ones((len(inputs), 1)), inputs])


def baseline_sums(frame: Frame, task: TaskSettings, weights: Floats, least: int = 1) -> Sums:
    """For a Cox model's chances: each interval's events, and its time at risk weighted by risk."""
    times, events = (frame[name] for name in task.outcome)
    times = np.nan_to_num(blurred_times(frame, times, events, least))
    at_risk, happened = exposures(times / interval_of(task), events)
    risks = np.exp((design(frame, task) @ weights).clip(max=40))
    return {"events": happened.sum(axis=0), "risk": risks @ at_risk}


def as_layer(task: TaskSettings, intercepts: Floats, slopes: Floats) -> Tensors:
    """The weights of the task's one linear layer."""
    if task.model == "cox":
        bias, place = np.append(0, intercepts - USUAL_LOG_HAZARD), 0
    else:
        place = task.positive_number or 0
        bias = intercepts * np.eye(2 if task.model == "logistic" else 1)[place]
    weight = np.outer(np.eye(len(bias))[place], slopes)
    return {"bias": torch.tensor(bias).float(), "weight": torch.tensor(weight).float()}
