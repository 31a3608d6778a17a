"""A regression at the site: its part in each Newton step, and in the survival curves.

Leaves the site: the survey, the likelihood's gradient and Hessian, events by time, and test scores.
"""

import json
from typing import Any

import numpy as np

from client_app.gate.errors import SiteError
from client_app.methods import steps
from client_app.methods.tables import survey
from client_app.methods.tables.survey import sent, upload, used_rows
from client_app.site import Answer, Site
from fedloom.messages import Failure, Request
from fedloom.methods.tables import BASELINE, CURVES, NEWTON
from fedloom.tensors import Tensors
from tasks.tables.bounded import BoundedNewton, one_of_each
from tasks.tables.curves import curve_cells, curve_sums, groupings
from tasks.tables.design import terms_of
from tasks.tables.frame import Floats, Frame
from tasks.tables.likelihoods import newton_sums
from tasks.tables.regression import baseline_sums, inputs_at, with_intercept
from tasks.tables.small_cells import is_small, rests_on_few


def _step(site: Site, request: Request) -> Answer:
    if (rows := _fitted_rows(site)) is None:
        return Answer("abstained")
    task = site.recipe.task
    inputs = with_intercept(inputs_at(rows, task, site.name, _sites(site, request)), task)
    return upload(newton_sums(rows, task, inputs, sent(request, "weights", inputs.shape[1])))


def _noisy_step(site: Site, request: Request) -> Answer:
    task, sites = site.recipe.task, _sites(site, request)
    model = BoundedNewton(task, len(terms_of(task)) + len(sites[1:]))
    weights = sent(request, "weights", model.size)

    def values(rows: Frame) -> Floats:
        return model.values(rows, inputs_at(rows, task, site.name, sites), weights)

    return upload({NEWTON: site.table.noisy_sum(NEWTON, values, complete=True)})


def _baseline(site: Site, request: Request) -> Answer:
    if (rows := _fitted_rows(site)) is None:
        return Answer("abstained")
    weights = sent(request, "weights", len(terms_of(site.recipe.task)))
    return upload(baseline_sums(rows, site.recipe.task, weights, site.table.cell_floor))


def _curves(site: Site, request: Request) -> Answer:
    if (rows := _fitted_rows(site)) is None:
        return Answer("abstained")
    names, grid = _listed(request, "groups"), sent(request, "times", -1)
    return upload(curve_sums(rows, site.recipe.task, names, grid, site.table.cell_floor))


def _noisy_curves(site: Site, request: Request) -> Answer:
    names, grid = _listed(request, "groups"), sent(request, "times", -1)

    def marks(rows: Frame) -> Any:
        (times, events), ways = (rows[n] for n in site.recipe.task.outcome), groupings(rows, names)
        cells = [curve_cells(groups, times, events, grid) for groups, _ in ways]
        return one_of_each(cells, [2 * size * (len(grid) + 1) for _, size in ways])

    return upload({CURVES: site.table.noisy_sum(CURVES, marks, complete=True)})


def _fitted_rows(site: Site) -> Frame | None:
    """A Hessian's line for a value that one patient has would be that patient's record."""
    if (rows := used_rows(site)) is None or (least := site.table.cell_floor) == 1:
        return rows
    if rows.unit_count < 2 * len(terms_of(site.recipe.task)):
        raise SiteError(Failure.SMALL_CELLS, "fewer than two units for each coefficient")
    for one in rows.variables:
        if (
            one.is_category
            and is_small(rows.tally(rows[one.name], len(one.levels))[1], least).any()
        ):
            raise SiteError(Failure.SMALL_CELLS, one.name)
        if rests_on_few(rows, rows[one.name], least):
            raise SiteError(Failure.SMALL_CELLS, one.name)
    return rows


def _own_layer(site: Site, request: Request) -> Tensors:
    """All sites are sent the same, so that their scores can be summed."""
    weights = dict(request.tensors)
    if (offsets := weights.pop("site_intercepts", None)) is not None:
        own = np.array([name == site.name for name in _sites(site, request)])
        weights["bias"] = weights["bias"] + offsets[own].sum(dim=0)
    return weights


def _sites(site: Site, request: Request) -> list[str]:
    """Those with an intercept. Only a recipe that says so may tell the sites' sums apart."""
    return _listed(request, "sites") if site.recipe.task.site_intercepts else []


def _listed(request: Request, option: str) -> list[str]:
    return list(map(str, json.loads(str(request.instructions.options[option]))))


ACTIONS = survey.ACTIONS | {
    NEWTON: _step,
    BASELINE: _baseline,
    CURVES: _curves,
    f"noisy-{NEWTON}": _noisy_step,
    f"noisy-{CURVES}": _noisy_curves,
    "score": steps.actions(predictor=_own_layer)["score"],
}
