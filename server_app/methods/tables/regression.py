"""Fits a linear, logistic, Poisson or Cox model as on the pooled rows, from the sites' sums.

Leaves the site: the survey, and at each of Newton's steps its gradient and Hessian. A Cox model is
stratified by site, so no patient's time is compared with one at another site.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fedloom.errors import InputError
from fedloom.methods.tables import BASELINE, NEWTON
from fedloom.recipe import TaskSettings
from fedloom.recipe.table import variables_of
from fedloom.report.wording import counted, listed
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from server_app.methods.tables.curves import exact_curves, noisy_curves
from server_app.methods.tables.newton import Likelihood, Maximum, approach, maximise
from server_app.methods.tables.private_survey import UNKNOWN_SCALE, noisy_scales
from server_app.methods.tables.sums import Summing, as_options
from server_app.methods.tables.survey import Surveyed, exact_survey
from server_app.outputs.coefficients import coefficients, write_coefficients
from strategies.base import Order
from tasks.tables.bounded import BoundedNewton
from tasks.tables.design import INTERVALS, scale_of, terms_of
from tasks.tables.frame import Floats, Frame
from tasks.tables.likelihoods import newton_sums, symmetric
from tasks.tables.outcomes import USUAL_LOG_HAZARD
from tasks.tables.regression import as_layer, baseline_sums, inputs_at, with_intercept
from tasks.tables.small_cells import is_small
from tasks.tables.survey import Survey


@dataclass(frozen=True)
class _Fit:
    found: Maximum
    first: Floats  # the intercepts of the model without any feature
    intercepts: Floats
    facts: dict[str, Any]


def fit(job: Job, start: Tensors) -> Result:
    summing = Summing(job)
    done = (_fit_noisily if job.recipe.privacy else _fit_exactly)(summing)
    task, sites = job.recipe.task, _with_intercepts(summing)
    count = len(terms_of(task))
    slopes, offsets = np.split(done.found.weights[-count - len(sites[1:]) :], [count])
    lines = coefficients(task, sites, done.found.weights, done.found.covariance, done.facts)
    for line in (line for line in lines if line["step"] == UNKNOWN_SCALE[1]):
        line["estimate"] = None
    write_coefficients(job.output.coefficients, lines)

    layer, options = as_layer(task, done.intercepts, slopes), as_options({"sites": sites})
    shared, empty = dict(layer), Order("score", as_layer(task, done.first, 0 * slopes))
    job.ask("before", "Scoring a model without features", dict.fromkeys(job.sites, empty))
    if sites:
        biases = [as_layer(task, np.array([one]), slopes)["bias"] for one in (0, *offsets)]
        layer["site_intercepts"], options["keep"] = torch.stack(biases), True
    scored = stages.score_after(
        job, 0, dict.fromkeys(sites or job.sites, Order("score", layer, options))
    )
    facts = {"regression": {"model": task.model, **done.facts, "coefficients": lines}}
    return Result(
        0,
        shared=None if sites else shared,
        kept_at_sites=[site for site in scored if site in sites],
        facts=facts,
    )


def _fit_exactly(summing: Summing) -> _Fit:
    job = summing.job
    survey = exact_survey(summing, variables_of(job.recipe.task))
    found, task = survey.found, job.recipe.task
    _require_enough(task, survey)
    # A level that no complete row has can be neither a term nor the reference.
    levels = {
        name: np.flatnonzero(found.levels[name][0])
        for name in task.features
        if name in found.levels
    }
    held = {name: [task.categories[name][at] for at in own] for name, own in levels.items()}
    job.settle(scales=found.scales(), categories=held)
    task, sites = job.recipe.task, _with_intercepts(summing)
    for name in (name for name, own in held.items() if len(own) == 1):
        raise InputError(f"{name!r} has a single value in the complete rows. Change task.features.")

    empty, is_cox = Frame.empty(variables_of(task)), task.model == "cox"
    inputs = with_intercept(inputs_at(empty, task, "", sites), task)
    size, free = inputs.shape[1], int(not is_cox)
    if found.used_rows <= size:
        raise InputError(
            f"{counted(found.used_rows, 'complete row')} cannot fit {size} coefficients."
        )

    def at(number: int, weights: Floats) -> Likelihood:
        like, sent = newton_sums(empty, task, inputs, weights), {"weights": weights}
        sums = summing.total(NEWTON, f"Fitting, step {number}", like, sent, number, sites=sites)
        return Likelihood(
            sums["likelihood"][0], sums["gradient"], symmetric(sums["information"], size)
        )

    first, start, penalties = np.array([_intercept(task, found)]), np.zeros(size), np.zeros(size)
    start[:free] = first[:free]
    variances = np.append(_variances(task, found, levels), [1 / (len(sites) or 1)] * len(sites[1:]))
    penalties[free:] = task.ridge * found.used_rows * variances
    columns = [
        *[None] * free,
        *(name for name, _ in terms_of(task)),
        *(f"site={s}" for s in sites[1:]),
    ]
    best = maximise(at, start, penalties, columns, is_quadratic=task.model == "linear")
    facts = _facts(job, survey, best)
    if not is_cox:
        return _Fit(best, first, best.weights[:1], facts)
    like = baseline_sums(empty, task, best.weights)
    sums = summing.total(BASELINE, "Finding the usual hazard", like, {"weights": best.weights})
    usual = sums["events"].sum() / sums["risk"].sum()
    hazards = np.log((sums["events"] + 0.01) / (sums["risk"] + 0.01 / usual))  # never zero
    facts["curves"] = exact_curves(summing, survey)
    return _Fit(best, np.full(INTERVALS, math.log(usual)), hazards, facts)


def _fit_noisily(summing: Summing) -> _Fit:
    job = summing.job
    scales, units = noisy_scales(summing, variables_of(job.recipe.task))
    job.settle(scales=scales | job.recipe.task.scales)
    task, sites = job.recipe.task, _with_intercepts(summing)
    count = len(terms_of(task))
    model = BoundedNewton(task, count + len(sites[1:]))
    mean, deviation = scale_of(task, task.outcome[0])
    usual = {"cox": USUAL_LOG_HAZARD, "poisson": math.log(max(mean, deviation / 10))}
    first, penalties = np.full(model.intercepts, usual.get(task.model, 0.0)), np.zeros(model.size)
    # How often a level occurs is not known, so it is taken to have a fifth of the rows.
    variances = np.array([1 if level is None else 0.16 for _, level in terms_of(task)])
    penalties[len(first) : len(first) + count] = task.ridge * max(units, 0) * variances

    def at(number: int, weights: Floats) -> tuple[Floats, float]:
        title, sent = f"Fitting, step {number}", {"weights": weights}
        return summing.noisy_total(NEWTON, title, len(model.units), sent, number, sites=sites)

    best = approach(at, np.append(first, np.zeros(model.inputs)), model.units, penalties)
    facts: dict[str, Any] = {"units": max(round(units), 0), "steps": best.steps}
    if task.model == "cox":
        facts["curves"] = noisy_curves(summing)
    return _Fit(best, first, best.weights[: len(first)], facts)


def _with_intercepts(summing: Summing) -> list[str]:
    return summing.sites if summing.job.recipe.task.site_intercepts else []


def _require_enough(task: TaskSettings, survey: Surveyed) -> None:
    """Before any Hessian is asked for: its line for a rare value would show those patients."""
    found = survey.found
    if not found.used_rows:
        emptiest = sorted(found.missing, key=found.missing.__getitem__, reverse=True)
        raise InputError(
            f"Every row lacks some value, most often {emptiest[0]!r}. Change task.features."
        )
    rare = [name for name, own in found.levels.items() if is_small(own[1], survey.floor).any()]
    least = survey.floor * found.used_rows / found.used_units  # in rows
    rare += [name for name, own in found.moments.items() if own.is_withheld or own.is_rare(least)]
    if rare and survey.floor > 1:
        raise InputError(
            f"Some value of {listed(list(map(repr, rare)), most=40)} is held by fewer patients "
            f"than a site's allow.min_rows, which is {survey.floor}: in all, or at a site whose "
            "sums are not masked. Merge such values at the sites, or change task.features."
        )
    name = task.outcome[-1]
    if name in found.levels:
        varies = bool(np.count_nonzero(found.levels[name][0]) > 1)
    else:
        varies = bool(
            found.moments[name].deviation if task.model == "linear" else found.moments[name].mean
        )
    if not varies:
        raise InputError(f"task.outcome: {name!r} has a single value in the complete rows.")


def _intercept(task: TaskSettings, found: Survey) -> float:
    """Of the model without any feature."""
    name = task.outcome[0]
    if task.model == "logistic":
        positive = found.levels[name][0][task.positive_number]
        return math.log(positive / (found.used_rows - positive))
    return math.log(found.moments[name].mean) if task.model == "poisson" else 0.0


def _variances(task: TaskSettings, found: Survey, levels: dict[str, Any]) -> Floats:
    """Of each term's input, so that the penalty is that of standardised terms."""
    rows, variances = found.used_rows, []
    for name in task.features:
        counts = found.levels[name][0][levels[name][1:]] if name in levels else None
        variances += [1.0] if counts is None else list(counts * (rows - counts) / rows / (rows - 1))
    return np.array(variances)


def _facts(job: Job, survey: Surveyed, best: Maximum) -> dict[str, Any]:
    found, task = survey.found, job.recipe.task
    left_out = found.rows - found.used_rows
    gaps = {name: count for name, count in found.missing.items() if count}
    if left_out:
        names = listed(sorted(gaps, key=gaps.__getitem__, reverse=True))
        job.warn(f"Left out for a missing value: {left_out:,} of {found.rows:,} rows, in {names}.")
    if found.used_units < found.used_rows:
        job.warn(
            f"{found.used_rows:,} rows are of {counted(found.used_units, 'patient')}. Each counts "
            "as independent, so the intervals may be too narrow."
        )
    facts = {"rows": found.used_rows, "incomplete_rows": left_out, "missing": gaps}
    if task.model == "cox":
        facts["events"] = round(found.moments[task.outcome[1]].mean * found.used_rows)
    return facts | {"steps": best.steps, "fit": best.likelihood, "differs": survey.differences}
