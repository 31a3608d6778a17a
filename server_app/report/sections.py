"""The report's sections. Each function yields none if the job has nothing to show for it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from fedloom.recipe import Recipe
from fedloom.report.wording import listed
from server_app.outputs.curves import drowned_checks, validation_curves
from server_app.outputs.outcome import MOMENTS, Comparison, Outcome
from server_app.outputs.summary import eligible_sites
from server_app.report import plots
from server_app.report.text import ALL_ROWS, number, score_cells, score_header, score_notes

Json = dict[str, Any]

_METRICS = {
    "loss": ("Test loss", "Cross-entropy per token or label, averaged over rows. Lower is better."),
    "accuracy": ("Accuracy", "The share of rows that got their own label. Higher is better."),
    "rouge1": ("ROUGE-1", "Words shared with the reference, as F1. Higher is better."),
    "rougeL": ("ROUGE-L", "The longest common word sequence, as F1. Higher is better."),
    "bertscore": ("BERTScore", "Likeness in meaning to the reference, as F1. Higher is better."),
}
_ACTIVITY = {"done": "training", "paused": "paused", "abstained": "too few rows"}


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: Sequence[Sequence[str]] = ()
    is_prose: bool = False


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    image: str | None = None
    table: Table | None = None
    folded: bool = False  # until the reader opens it


def language_scores(summary: Json, outcome: Outcome) -> Iterator[Section]:
    across, counts = summary["across_languages"], summary["languages"]
    for metric in across["before"]:
        name, meaning = _METRICS[metric]
        found = {lang: one for lang, one in outcome.languages(metric).items() if lang in counts}
        # A new head's scores are no reference, so a classifier's results stand alone here.
        shown = slice(1, 2) if outcome.against_commonest else slice(None)
        rows = [
            [lang, f"{counts[lang]['rows']:,}", *score_cells(one)[shown]]
            for lang, one in found.items()
        ]
        footer = [
            [
                label,
                "",
                *[*(number(across[m].get(metric, {}).get(key)) for m in MOMENTS), ""][shown],
            ]
            for key, label in (("mean", "Mean"), ("spread", "Spread (standard deviation)"))
        ]
        yield Section(
            f"{name} by language",
            f"{meaning} Each language pools its test rows from all sites.",
            None if outcome.against_commonest else _gains(found, name, MOMENTS),
            Table(["Language", "Test rows", *["Before", "After", "Change"][shown]], rows, footer),
        )


def site_scores(summary: Json, outcome: Outcome) -> Iterator[Section]:
    rows = [
        [
            name,
            *_counts(site, knows_cuts="synthetic" not in summary),
            f"{site['steps']:,}",
            *score_cells(outcome.sites[name]),
        ]
        for name, site in summary["sites"].items()
    ]
    reference = "the starting model"
    if outcome.against_commonest:
        reference = "its commonest training label for every row,"
    text = f"Each site's test {outcome.score} with {reference} and with its final predictor."
    if "synthetic" in summary:
        text = (
            "The accuracy on each site's test rows of a word classifier that has learnt from the "
            "whole pool (before), or from the far smaller result (after)."
        )
    header = score_header(outcome)
    is_plotted = outcome.against_commonest or not summary["languages"]
    yield Section(
        "Sites",
        " ".join([text, *score_notes(outcome)]),
        _gains(outcome.sites, outcome.score.title, header[:2]) if is_plotted else None,
        Table(
            ["Site", "Training rows", "Rows cut", "Steps", *map(str.capitalize, header)],
            rows,
            [[ALL_ROWS.capitalize(), "", "", "", *score_cells(outcome.overall)]],
        ),
    )


def activity(summary: Json, records: Sequence[Json], is_sampled: bool) -> Iterator[Section]:
    states: dict[str, dict[int, str]] = defaultdict(dict)
    for record in records:
        if "counted" in record:
            states[record["site"]][record["round"]] = _ACTIVITY.get(record["state"], "missing")
    if not states:
        return
    rounds = sorted({number for own in states.values() for number in own})
    sites = eligible_sites(summary["sites"], records) if is_sampled else states
    unasked = "not chosen" if is_sampled else "missing"
    cells = {site: [states[site].get(n, unasked) for n in rounds] for site in sites}
    steps, saved = summary["cost"]["steps"], summary["cost"]["steps_saved"]
    moves = [pair for own in states.values() for pair in pairwise(own.values())]
    pauses, resumes = moves.count(("training", "paused")), moves.count(("paused", "training"))
    text = f"Pauses: {pauses}. Resumptions: {resumes}."
    if saved:
        text += (
            f" Pausing saved {saved:,} of the {steps + saved:,} steps that these rounds would "
            f"otherwise have taken ({saved / (steps + saved):.0%})."
        )
    text = text if pauses else "No site paused."
    if is_sampled:
        turns = [len(states[site]) for site in sites]
        text = f"Each site was chosen for {min(turns)} to {max(turns)} of the rounds. {text}"
    yield Section("Who trained when", text, plots.activity(cells))


def validation(recipe: Recipe, records: Sequence[Json]) -> Iterator[Section]:
    losses, drowned = validation_curves(recipe, records), drowned_checks(recipe, records)
    text = "Each site's checks on its own validation rows, which decide when to pause or stop."
    if recipe.privacy:
        text += " They carry privacy noise, unless those rows are public."
    if drowned:
        text += f" Those of {listed(drowned)} are all noise, and are not drawn."
    if losses or drowned:
        plot = plots.curves(losses, "validation loss") if losses else None
        yield Section("Validation loss", text, plot)


def composition(partition: Json, by: str) -> Iterator[Section]:
    if any(partition["sites"].values()):
        yield Section(
            f"Who holds which {by}",
            f"Training rows by site and {by}.",
            plots.composition(partition["sites"]),
        )


def merging(rule: str, records: Sequence[Json]) -> Iterator[Section]:
    errors = {r["round"]: r["merge_error"] for r in records if "merge_error" in r}
    if errors:
        yield Section(
            "Merging",
            f'Under the rule "{rule}", the merged adapter differed from the exact mean of the '
            f"sites' updates by {errors[max(errors)]:.1%} of that mean's norm in the last round, "
            f"and by {max(errors.values()):.1%} at most.",
        )


def _counts(site: Json, knows_cuts: bool) -> list[str]:
    if not site["rows"]:
        return ["n/a", "n/a"]
    if site["rows"].get("train") is None:
        return ["withheld", "withheld"]
    cut = sum(filter(None, site["truncated"].values()))
    return [f"{site['rows']['train']:,}", f"{cut:,}" if knows_cuts else "n/a"]


def _gains(found: Mapping[str, Comparison], metric: str, labels: Sequence[str]) -> str | None:
    """A line from one noisy figure to another would draw the noise as a change."""
    pairs = {
        name: (one.reference.value, one.result.value)
        for name, one in found.items()
        if one.reference and one.result and one.verdict != "not measurable"
    }
    return plots.gains(pairs, metric, labels) if pairs else None
