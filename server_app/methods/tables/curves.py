"""Kaplan-Meier curves on a public grid of times, and the log-rank test, stratified by site."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from scipy import special

from fedloom.errors import InputError
from fedloom.methods.tables import CURVES
from fedloom.recipe import Recipe
from fedloom.recipe.table import Variable, features_of, variables_of
from fedloom.report.spreadsheets import as_csv
from fedloom.report.wording import round_step
from fedloom.storage.files import write_atomically
from server_app.methods.tables.sums import Summing
from server_app.methods.tables.survey import Surveyed
from tasks.tables.curves import curve_sums, levels_of
from tasks.tables.design import scale_of
from tasks.tables.frame import Floats, Frame

_MOST_GROUPS = 6
_Z = 1.959963984540054


def exact_curves(summing: Summing, survey: Surveyed) -> list[dict[str, Any]]:
    recipe = summing.job.recipe
    binary = [name for name, own in survey.found.moments.items() if own.is_binary]
    ways, grid = _ways(recipe, binary, most=3), _grid(recipe, steps=100, deviations=4)
    shown = recipe.method.times or grid.tolist()
    grid = np.union1d(grid[grid < shown[-1]], shown)  # long steps would overstate survival
    names = [one.name for one in ways]
    like = curve_sums(Frame.empty(variables_of(recipe.task)), recipe.task, names, grid)
    sums = summing.total(CURVES, "Counting the events", like, {"times": grid}, groups=names)
    found = []
    for number, way in enumerate([None, *ways]):
        if np.isnan(counts := sums[f"counts/{number}"]).any():
            summing.job.warn(
                f"There are no curves by {way and way.name}: at a site whose sums are not masked, "
                "some group has fewer events or censored rows than its allow.min_rows."
            )
            continue
        groups = _groups(way, counts.astype(int), grid, survey.floor)
        groups = {name: [p for p in own if p["time"] in shown] for name, own in groups.items()}
        test = _log_rank(sums[f"log-rank/{number}"]) if way else {}
        found.append({"by": way and way.name, "groups": groups, **test})
    if survey.floor > 1 and not summing.job.is_masked:
        summing.job.warn(
            "The job is not masked, so times were blurred, and curves are approximate."
        )
    return _written(summing, found)


def noisy_curves(summing: Summing) -> list[dict[str, Any]]:
    """Without intervals or a test, which would have to allow for the noise."""
    recipe = summing.job.recipe
    ways, grid = _ways(recipe, recipe.method.groups, most=1), _grid(recipe, steps=10, deviations=2)
    grid = np.array(recipe.method.times or grid, float)
    sizes = [2 * (len(grid) + 1) * n for n in (1, *(len(levels_of(one)) for one in ways))]
    sums, noise = summing.noisy_total(
        CURVES, "Counting the events", sum(sizes), {"times": grid}, groups=[w.name for w in ways]
    )
    parts = np.split(sums * math.sqrt(len(sizes)), np.cumsum(sizes)[:-1])
    least = 3 * noise * math.sqrt(len(sizes) * len(grid))  # at risk, to stand clear of the noise
    found = []
    for way, part in zip([None, *ways], parts, strict=True):
        groups = _groups(way, part.reshape(-1, 2, len(grid) + 1), grid, least, is_noised=True)
        found.append({"by": way and way.name, "groups": groups})
    return _written(summing, found)


def _ways(recipe: Recipe, binary: Sequence[str], most: int) -> list[Variable]:
    able = {one.name: one for one in features_of(recipe.task) if one.levels or one.name in binary}
    for name in (name for name in recipe.method.groups if name not in able):
        raise InputError(f"method.groups: {name!r} is neither a category nor of 0 and 1 alone.")
    usual = [name for name, one in able.items() if 1 < len(levels_of(one)) <= _MOST_GROUPS]
    return [able[name] for name in recipe.method.groups or usual[:most]]


def _grid(recipe: Recipe, steps: int, deviations: int) -> Floats:
    mean, deviation = scale_of(recipe.task, recipe.task.outcome[0])
    step = round_step((end := max(mean, 0) + deviations * deviation) / steps)
    return np.array([float(f"{n * step:.12g}") for n in range(1, math.ceil(end / step) + 1)])


def _groups(
    way: Variable | None, counts: Floats, grid: Floats, least: float, is_noised: bool = False
) -> dict[str, list[dict[str, Any]]]:
    names = [f"{way.name}={level}" for level in levels_of(way)] if way else [""]
    curves = (list(_curve(own[0], own[1], grid, least, is_noised)) for own in counts)
    return {name: curve for name, curve in zip(names, curves, strict=True) if curve}


def _curve(
    censored: Floats, events: Floats, grid: Floats, least: float, is_noised: bool
) -> Iterator[dict[str, Any]]:
    """It ends when fewer than `least` are at risk. The interval is Greenwood's, on log(-log)."""
    at_risk, survival, variance = (censored + events)[::-1].cumsum()[::-1].tolist(), 1.0, 0.0
    for time, alive, died, gone in zip(
        grid.tolist(), at_risk, events.tolist(), censored, strict=False
    ):
        if alive < least or 0 < alive - died - gone < least or not survival:
            return
        if is_noised:  # its steps are long, so whoever leaves in one was at risk for half of it
            survival *= 1 - min(max(died, 0) / max(alive - max(gone, 0) / 2, 1), 1)
            yield {
                "time": time,
                "at_risk": max(round(alive - died - gone), 0),
                "survival": float(survival),
            }
            continue
        survival *= 1 - died / alive
        variance += died / alive / max(alive - died, 1)
        power = math.exp(_Z * variance**0.5 / -math.log(survival)) if 0 < survival < 1 else 1
        ends = {"ci_low": survival**power, "ci_high": survival ** (1 / power)}
        yield {"time": time, "at_risk": int(alive - died - gone), "survival": survival, **ends}


def _log_rank(sums: Floats) -> dict[str, Any]:
    surplus, covariance = sums[0], sums[1:]
    if not (freedom := int(np.linalg.matrix_rank(covariance, tol=1e-9 * max(covariance.max(), 1)))):
        return {}
    statistic = float(surplus @ np.linalg.pinv(covariance, 1e-9, hermitian=True) @ surplus)
    p_value = float(special.chdtrc(freedom, statistic))
    return {"log_rank": {"statistic": statistic, "freedom": freedom, "p_value": p_value}}


def _written(summing: Summing, ways: list[dict[str, Any]]) -> list[dict[str, Any]]:
    lines = [
        {"group": name, **point, "log_rank_p": way.get("log_rank", {}).get("p_value")}
        for way in ways
        for name, curve in way["groups"].items()
        for point in curve
    ]
    header = ("group", "time", "at_risk", "survival", "ci_low", "ci_high", "log_rank_p")
    write_atomically(summing.job.output.curves, as_csv(header, lines))
    return ways
