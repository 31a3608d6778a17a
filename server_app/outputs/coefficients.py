"""A regression's weights in the columns' own units, as coefficients.csv has them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from fedloom.recipe import TaskSettings
from fedloom.report.spreadsheets import as_csv
from fedloom.storage.files import write_atomically
from tasks.tables.design import scale_of, terms_of
from tasks.tables.frame import Floats

INTERCEPT = "intercept"
HEADER = ("term", "estimate", "std_error", "ci_low", "ci_high", "p_value")


def coefficients(
    task: TaskSettings,
    sites: Sequence[str],
    weights: Floats,
    covariance: Floats | None,
    facts: Mapping[str, Any],
) -> list[dict[str, Any]]:
    """Beside the `HEADER`, each has the `step` by which a plot shows it: a deviation, or 1."""
    terms = [*terms_of(task), *(("site", site) for site in sites[1:])]
    names = [name if level is None else f"{name}={level}" for name, level in terms]
    means, steps = np.array([(0, 1) if level else scale_of(task, name) for name, level in terms]).T
    back = np.diag(1 / steps)
    if task.model == "cox":
        weights = weights[-len(terms) :]
    else:
        back = np.block([[np.ones(1), -means / steps], [np.zeros((len(terms), 1)), back]])
        names, steps = [INTERCEPT, *names], np.append(1, steps)
    centre, unit = scale_of(task, task.outcome[0]) if task.model == "linear" else (0, 1)
    estimates = back @ weights * unit
    estimates[0] += centre
    columns = [names, estimates.tolist()]
    if covariance is not None:
        errors = np.sqrt(np.diag(back @ covariance @ back.T)) * unit
        freedom = facts["rows"] - len(weights) if task.model == "linear" else np.inf
        errors *= np.sqrt(-2 * facts["fit"] / freedom) if task.model == "linear" else 1
        reach = special.stdtrit(freedom, 0.975) * errors
        ratios = np.divide(abs(estimates), errors, np.full(len(errors), np.inf), where=errors > 0)
        parts = errors, estimates - reach, estimates + reach, 2 * special.stdtr(freedom, -ratios)
        columns += [part.tolist() for part in parts]
    lines = zip(zip(*columns, strict=True), steps.tolist(), strict=True)
    blank = dict.fromkeys(HEADER)
    return [blank | dict(zip(HEADER, line, strict=False)) | {"step": step} for line, step in lines]


def write_coefficients(path: Path, lines: Sequence[Mapping[str, Any]]) -> None:
    write_atomically(path, as_csv(HEADER, [{name: one[name] for name in HEADER} for one in lines]))
