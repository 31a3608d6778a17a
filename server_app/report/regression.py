"""A fitted regression, for the page and the terminal."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from fedloom.recipe import TaskSettings
from fedloom.report.table import Table
from fedloom.report.wording import counted, significant

Fit = Mapping[str, Any]  # as summary.json has it

RATIOS = {"logistic": "Odds ratio", "poisson": "Rate ratio", "cox": "Hazard ratio"}
_NAMES = {"linear": "Linear", "logistic": "Logistic", "poisson": "Poisson", "cox": "Cox"}


def headline(fit: Fit, task: TaskSettings) -> str:
    subject = task.outcome[-1]
    if task.positive_number is not None:
        subject += f" = {task.label_names[task.positive_number]}"
    if "units" in fit:
        size = f"about {counted(fit['units'], 'unit')}, with privacy noise"
    else:
        size = counted(fit["rows"], "row")
        size += f" with {counted(fit['events'], 'event')}" if "events" in fit else ""
    return f"{_NAMES[fit['model']]} regression of {subject}, fitted on {size}."


def notes(fit: Fit, task: TaskSettings, held_out: int, has_validation: bool) -> Iterator[str]:
    if "units" in fit:
        yield "There are no intervals, since the usual ones would not allow for the noise."
    elif task.ridge:
        yield "The ridge penalty shrinks the estimates, and the intervals do not allow for that."
    if held_out:
        shares = "data.test_share" + " and data.validation_share" * has_validation
        yield f"Held out: {counted(held_out, 'row')}. To fit on all rows, set {shares} to 0."


def table(fit: Fit) -> Table:
    ratio, rows = RATIOS.get(fit["model"]), []
    for number, line in enumerate(fit["coefficients"]):
        ends = [line[key] for key in ("estimate", "ci_low", "ci_high") if line[key] is not None]
        row = {"Term": line["term"], "Estimate": _with_interval(ends, line["std_error"])}
        if ratio:
            is_intercept = not number and fit["model"] != "cox"
            ratios = [math.exp(min(one, 700)) for one in ends]
            spread = line["std_error"] and min(ratios[0] * line["std_error"], ratios[1])
            row[ratio] = "" if is_intercept else _with_interval(ratios, spread)
        if line["p_value"] is not None:
            row["p"] = p_value(line["p_value"])
        rows.append(row)
    return Table.of(rows)


def p_value(value: float) -> str:
    return "<0.001" if value < 0.001 else f"{value:.3f}"


def _with_interval(values: list[float], spread: float | None) -> str:
    if not values:
        return "not known"
    first, *ends = (significant(one, spread or abs(values[0]) / 10) for one in values)
    return f"{first} ({' to '.join(ends)})" if ends else first
