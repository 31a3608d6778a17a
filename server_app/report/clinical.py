"""The sections on a classifier's clinical scores: a table, ROC curves and calibration."""

from collections.abc import Iterator, Mapping

import numpy as np

from fedloom.report import plots
from fedloom.report.page import Section
from fedloom.report.table import Table
from fedloom.scores import Score, by_label, curves
from fedloom.scores.clinical import ByLabel, clinical_scores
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
    if not any(isinstance(score, ByLabel) for score in scores):
        return
    outcome, first = job.outcome, next(s for s in scores if isinstance(s, ByLabel))
    afters = {site: after.get("scores") for site, (_, after) in outcome.replies.items()}
    if not (parts := {site: own for site, own in afters.items() if own and has(own, first)}):
        return
    columns = [score for score in scores if score.name != "macro_f1" or not first.exclusive]
    rows = [
        [site_name(job, site), *(_cell(s, outcome.result_at([site], s)) for s in columns)]
        for site in outcome.sites
        if site in parts
    ]
    footer = [
        [title, *(_cell(score, outcome.result_at(sites, score)) for score in columns)]
        for title, sites in outcome.groups(job.recipe.federation.test_only).items()
    ]
    header = ["Site", *(score.title for score in columns)]
    table = Table(header, rows, footer) if rows else Table(header, footer)
    yield Section("Clinical scores", _how_read(job, first, columns), table=table)

    whole, names = table_of(list(parts.values()), first), job.recipe.task.label_names
    drawn = {names[n]: curve for n, curve in _commonest(whole)}
    if first.positive is not None and drawn:
        own = {s: table_of([parts[s]], first).parts("auroc") for s in outcome.sites if s in parts}
        sites = {site: part[0][1] for site, part in own.items() if part}
        drawn = {_ALL: whole.curves[first.positive], **(sites if len(own) <= _MOST_CURVES else {})}
    if drawn:
        yield from _plots(drawn, "site" if first.positive is not None else "label", whole.noise)
    if first.positive is None:
        yield _each_label(whole, names, [s for s in columns if isinstance(s, ByLabel)])


def _cell(score: Score, one: Estimate | None) -> str:
    return interval_below(with_interval(score, one)).replace(" to ", "\N{EN DASH}")


def _how_read(job: StoredJob, first: ByLabel, scores: list[Score]) -> str:
    if first.positive is not None:
        name = job.recipe.task.label_names[first.positive]
        subject = f"The positive label is {name}; task.positive chooses it."
    else:
        subject = "Each label is held against the rest, and a figure is the mean over those held."
    rule = "its likeliest label" if first.exclusive else "each label that is likelier than not"
    meanings = " ".join(
        f"{score.title}: {score.meaning[0].lower()}{score.meaning[1:]}" for score in scores
    )
    return (
        f"Of the final predictor on the test rows, with 95% intervals. {subject} A row gets "
        f"{rule}. n/a stands for too few rows of a label. {meanings}"
    )


def _commonest(table: by_label.Table) -> list[tuple[int, tuple[Array, Array]]]:
    return sorted(table.parts("auroc"), key=lambda part: -part[1][0][1].sum())[:_MOST_CURVES]


def _plots(drawn: Curves, kind: str, noise: float) -> Iterator[Section]:
    each = "each of the commonest labels, over all rows" if kind == "label" else "the sites"
    yield Section(
        "ROC curves",
        f"For {each}: what is found, and at what price, as the threshold falls. Guessing follows "
        "the diagonal.",
        plots.in_a_square(
            {name: _roc(counts) for name, (counts, _) in drawn.items()},
            "1 - specificity",
            "sensitivity",
        ),
    )
    fewest = max(_FEWEST_IN_A_TENTH, 8 * noise)
    yield Section(
        "Calibration",
        f"For {each}: on the diagonal, a probability can be taken at its word. A point is a tenth "
        f"of the scale that has {fewest:.0f} rows or more.",
        plots.in_a_square(
            {name: _calibration(*curve, fewest) for name, curve in drawn.items()},
            "predicted probability",
            "share of rows with the label",
            marked=True,
        ),
    )


def _roc(counts: Array) -> Array:
    passed = np.pad(counts[:, ::-1].cumsum(axis=1), ((0, 0), (1, 0)))
    return np.asarray(np.maximum.accumulate(passed / passed[:, -1:], axis=1).clip(0, 1))


def _calibration(counts: Array, chances: Array, fewest: float) -> Array:
    rows = counts.sum(axis=0)
    every, *parts = np.stack([rows, chances * rows, counts[1]]) @ curves.in_tenths(chances)
    return np.asarray((np.stack(parts)[:, every >= fewest] / every[every >= fewest]).clip(0, 1))


def _each_label(table: by_label.Table, names: list[str], scores: list[ByLabel]) -> Section:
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
