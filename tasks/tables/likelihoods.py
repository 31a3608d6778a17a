"""A regression's log-likelihood, gradient and information at one site. They add up over sites."""

import numpy as np
from scipy import sparse
from scipy.special import expit

from fedloom.recipe import TaskSettings
from fedloom.tensors.exact_sums import Sums
from tasks.tables.design import standardised
from tasks.tables.frame import Floats, Frame

_MOST_LOG = 40.0  # of a rate. Only a step that is about to be taken back gets this far


def response(frame: Frame, task: TaskSettings) -> Floats:
    """Of a model with one outcome."""
    name = task.outcome[0]
    if task.model == "logistic":
        return np.asarray(frame[name] == task.positive_number, float)
    return standardised(frame, task, name) if task.model == "linear" else frame[name]


def row_parts(model: str, sums: Floats, outcome: Floats) -> tuple[Floats, Floats, Floats]:
    """Each row's log-likelihood, residual and curvature, given its weighted sum of inputs."""
    if model == "linear":
        return -((outcome - sums) ** 2) / 2, outcome - sums, np.ones(sums.shape)
    if model == "poisson":
        rates = np.exp(sums.clip(max=_MOST_LOG))
        return outcome * sums.clip(max=_MOST_LOG) - rates, outcome - rates, rates
    sign = 2 * outcome - 1
    return -np.logaddexp(0, -sign * sums), sign * expit(-sign * sums), expit(sums) * expit(-sums)


def newton_sums(frame: Frame, task: TaskSettings, inputs: Floats, weights: Floats) -> Sums:
    """The information is symmetric, so only its upper half is given."""
    if task.model == "cox":
        value, gradient, information = _cox(inputs, weights, *(frame[n] for n in task.outcome))
    else:
        values, residuals, curvatures = row_parts(
            task.model, inputs @ weights, response(frame, task)
        )
        value, gradient = values.sum(), residuals @ inputs
        information = inputs.T @ (inputs * curvatures[:, None])
    half = information[np.triu_indices(len(weights))]
    return {"likelihood": np.array([value]), "gradient": gradient, "information": half}


def symmetric(half: Floats, size: int) -> Floats:
    upper = np.zeros((size, size))
    upper[np.triu_indices(size)] = half
    return upper + np.triu(upper, 1).T


def _cox(
    inputs: Floats, weights: Floats, times: Floats, events: Floats
) -> tuple[float, Floats, Floats]:
    """The partial likelihood with Efron's (1977) ties: each tied event removes its share of all."""
    if not events.any():
        return 0.0, np.zeros(len(weights)), np.zeros((len(weights),) * 2)
    order = np.argsort(-times, kind="stable")  # so that those at risk come before
    inputs, events = inputs[order] - inputs.mean(axis=0), events[order]
    sums = inputs @ weights
    sums = (sums - sums.max()).clip(min=-300)
    risks = np.exp(sums)
    _, starts, at = np.unique(-times[order], return_index=True, return_inverse=True)
    tied = np.add.reduceat(events, starts).astype(int)
    of_event = np.repeat(np.arange(len(starts)), tied)
    gone = (np.arange(len(of_event)) - (tied.cumsum() - tied)[of_event]) / tied[of_event]

    weighted = np.column_stack([risks, inputs * risks[:, None]])
    by_time = sparse.csr_array((np.ones(len(at)), (at, np.arange(len(at)))))
    at_risk = (by_time @ weighted).cumsum(axis=0)[of_event]
    at_risk -= gone[:, None] * ((by_time * events) @ weighted)[of_event]
    totals, means = at_risk[:, 0], at_risk[:, 1:] / at_risk[:, :1]
    hazards, shares = (np.bincount(of_event, top / totals, len(starts)) for top in (1, gone))
    expected = risks * (hazards[::-1].cumsum()[::-1][at] - events * shares[at])
    information = inputs.T @ (inputs * expected[:, None]) - means.T @ means
    return events @ sums - np.log(totals).sum(), (events - expected) @ inputs, information
