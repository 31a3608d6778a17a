"""The page's sections on a cohort, a regression and survival curves."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedloom.report import plots
from fedloom.report.page import Section
from fedloom.report.table import Table
from fedloom.report.wording import round_step
from server_app.outputs.stored import StoredJob
from server_app.report import cohort, regression
from server_app.report.text import interval_below, regression_notes

_TIMES_SHOWN = 6
_MOST_HISTOGRAMS = 60


def sections(job: StoredJob) -> Iterator[Section]:
    if statistics := job.summary.get("statistics"):
        yield from _cohort(statistics)
    if fit := job.summary.get("regression"):
        yield _forest(job, fit)
        for way in fit.get("curves", ()):
            yield from _curves(way, job.recipe.task.outcome)


def _cohort(statistics: Mapping[str, Any]) -> Iterator[Section]:
    table = cohort.table_one(statistics)
    rows = [[name, *map(interval_below, cells)] for name, *cells in table.rows]
    yield Section("The cohort", cohort.explanation(statistics), table=Table(table.header, rows))
    numbers = [one for one in statistics["columns"] if one["kind"] in ("number", "date")]
    for column in [one for one in numbers if any(one["all"]["cells"])][:_MOST_HISTOGRAMS]:
        counts = dict(zip(column["cells"], column["all"]["cells"], strict=True))
        plot = plots.counts(counts, "rows at all sites")
        yield Section(f"Histogram of {column['name']}", "", plot, folded=True)


def _forest(job: StoredJob, fit: Mapping[str, Any]) -> Section:
    lines = fit["coefficients"][fit["model"] != "cox" :]
    found = [
        (one["term"], *(one[k] and one[k] * one["step"] for k in ("estimate", "ci_low", "ci_high")))
        for one in lines
    ]
    ratio = regression.RATIOS.get(fit["model"])
    text = (
        "Each term is adjusted for all others, and a category is set against its first value. The "
        "plot shows a number's effect for one standard deviation, and the table for one unit."
        + " The model is stratified by site." * ("events" in fit)
        + " Intervals are 95%." * ("rows" in fit)
    )
    axis = ratio.lower() if ratio else f"change in {job.recipe.task.outcome[0]}"
    plot = plots.forest(found, axis, are_logs=bool(ratio))
    return Section(
        "Coefficients", " ".join([text, *regression_notes(job)]), plot, regression.table(fit)
    )


def _curves(way: Mapping[str, Any], outcome: list[str]) -> Iterator[Section]:
    groups = {name or "all rows": curve for name, curve in way["groups"].items() if curve}
    if not groups:
        return
    text = f"The share without {outcome[1]!r}, by Kaplan and Meier. The table has the rows at risk."
    if test := way.get("log_rank"):
        shown = regression.p_value(test["p_value"])
        text += f" Log-rank test, stratified by site: p {'= ' * (shown[0] != '<')}{shown}."
    times = [point["time"] for point in max(groups.values(), key=len)]
    every = max(round(round_step(len(times) / _TIMES_SHOWN)), 1)
    steps = range(every - 1, len(times), every)
    rows = [
        [name, *(f"{own[n]['at_risk']:,}" if n < len(own) else "" for n in steps)]
        for name, own in groups.items()
    ]
    table = Table([outcome[0], *(f"{times[n]:g}" for n in steps)], rows)
    title = f"Survival by {way['by']}" if way["by"] else "Survival"
    yield Section(title, text, plots.survival(groups, outcome[0]), table)
