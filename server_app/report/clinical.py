"""The sections on a classifier's clinical scores: a table, ROC curves and calibration."""

from collections.abc import Container, Iterator, Mapping
from itertools import starmap

import numpy as np

from fedloom.report import plots
from fedloom.report.page import Section
from fedloom.report.table import Table
from fedloom.scores import Score, curves
from fedloom.scores.by_label import Table as Counts
from fedloom.scores.clinical import ByLabel, by_label, clinical_scores
from fedloom.scores.curves import FIGURES, Array
from server_app.outputs.estimates import Estimate, has
from server_app.outputs.label_estimates import table_of
from server_app.outputs.stored import StoredJob
from server_app.report.text import interval_below, shown, site_name, with_interval

Curves = Mapping[str, tuple[Array, Array]]  # counts and their probabilities, by name

_MOST_CURVES = 7
_ALL = "all rows"
_FEWEST_IN_A_TENTH = 5


def scores_in(job: StoredJob) -> list[Score]:
    """Those that these sections show."""
    listed = job.scores.listed
    built_in = clinical_scores(job.recipe.task)  # a score of one's own may have such a name
    return [score for score in listed if isinstance(score, ByLabel) or score in built_in]


def sections(job: StoredJob) -> Iterator[Section]:
    scores = scores_in(job)
    if not by_label(scores):
        return
    outcome, first = job.outcome, by_label(scores)[0]
    afters = {site: after.get("scores") for site, (_, after) in outcome.replies.items()}
    if not (parts := {site: own for site, own in afters.items() if own and has(own, first)}):
        return
    columns = [score for score in scores if score.name != "macro_f1" or not first.exclusive]
    of_calibration = [score for score in columns if score.better == "lower"]
    others = [score for score in columns if score not in of_calibration]
    yield Section(
        "Clinical scores",
        f"{_how_read(job, first)} {_meanings(others)}",
        None,
        _table(job, parts, others),
    )

    whole, names = table_of(list(parts.values()), first), job.recipe.task.label_names
    drawn = {names[n]: curve for n, curve in _commonest(whole)}
    if first.positive is not None and drawn:
        own = {s: table_of([parts[s]], first).parts("auroc") for s in outcome.sites if s in parts}
        sites = {site: part[0][1] for site, part in own.items() if part}
        drawn = {_ALL: whole.curves[first.positive], **(sites if len(own) <= _MOST_CURVES else {})}
    each = "the sites" if first.positive is not None else "the commonest labels, over all rows"
    if drawn:
        yield _roc_section(drawn, each)
    fewest = max(_FEWEST_IN_A_TENTH, 8 * whole.noise)
    points = {name: _calibration(*curve, fewest) for name, curve in drawn.items()}
    yield Section(
        "Calibration",
        f"For {each}: on the diagonal, a probability can be taken at its word. A point is a tenth "
        f"of the scale that has {fewest:.0f} rows or more. {_meanings(of_calibration)}",
        plots.in_a_square(points, "probability", "share with the label", True) if drawn else None,
        _table(job, parts, of_calibration),
    )
    if first.positive is None:
        yield _each_label(whole, names, by_label(columns))


def _table(job: StoredJob, scored: Container[str], scores: list[Score]) -> Table:
    def line(title: str, sites: list[str]) -> list[str]:
        return [title, *(_cell(score, job.outcome.result_at(sites, score)) for score in scores)]

    rows = [line(site_name(job, site), [site]) for site in job.outcome.sites if site in scored]
    footer = list(starmap(line, job.outcome.groups(job.recipe.federation.test_only).items()))
    header = ["Site", *(score.title for score in scores)]
    return Table(header, rows, footer) if rows else Table(header, footer)


def _cell(score: Score, one: Estimate | None) -> str:
    return interval_below(with_interval(score, one)).replace(" to ", "\N{EN DASH}")


def _how_read(job: StoredJob, first: ByLabel) -> str:
    if first.positive is not None:
        name = job.recipe.task.label_names[first.positive]
        subject = f"The positive label is {name}; task.positive chooses it."
    else:
        subject = "Each label is held against the rest, and a figure is the mean over those held."
    rule = "its likeliest label" if first.exclusive else "each label that is likelier than not"
    return (
        f"Of the final predictor on the test rows, with 95% intervals. {subject} A row gets "
        f"{rule}. n/a stands for too few rows of a label."
    )


def _meanings(scores: list[Score]) -> str:
    return " ".join(f"{s.title}: {s.meaning[0].lower()}{s.meaning[1:]}" for s in scores)


def _commonest(table: Counts) -> list[tuple[int, tuple[Array, Array]]]:
    return sorted(table.parts("auroc"), key=lambda part: -part[1][0][1].sum())[:_MOST_CURVES]


def _roc_section(drawn: Curves, each: str) -> Section:
    points = {name: _roc(counts) for name, (counts, _) in drawn.items()}
    return Section(
        "ROC curves",
        f"For {each}: what is found, and at what price, as the threshold falls. Guessing follows "
        "the diagonal.",
        plots.in_a_square(points, "1 - specificity", "sensitivity"),
    )


def _roc(counts: Array) -> Array:
    passed = np.pad(counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
    return np.asarray(np.maximum.accumulate(passed / passed[:, -1:], axis=1).clip(0, 1))


def _calibration(counts: Array, chances: Array, fewest: float) -> Array:
    rows = counts.sum(axis=0)
    every, *parts = np.stack([rows, chances * rows, counts[1]]) @ curves.in_tenths(chances)
    return np.asarray((np.stack(parts)[:, every >= fewest] / every[every >= fewest]).clip(0, 1))


def _each_label(table: Counts, names: list[str], scores: list[ByLabel]) -> Section:
    parts = {score: dict(table.parts(score.name)) for score in scores}

    def cell(score: ByLabel, label: int) -> str:
        own = parts[score].get(label)
        return shown(score, own and float(np.clip(FIGURES[score.name](*own), 0, 1)))

    rows = [
        [name, f"{table.confusion[n, 1].sum():,.0f}", *(cell(score, n) for score in scores)]
        for n, name in enumerate(names)
        if any(n in own for own in parts.values())
    ]
    header = ["Label", "Test rows", *(s.title.removeprefix("Macro-") for s in scores)]
    return Section("Each label", "Over all test rows.", table=Table(header, rows), folded=True)
