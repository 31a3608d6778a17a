"""The report's sections. Each function yields none if the job has nothing to show for it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from server_app.curves import by_round
from server_app.report import plots
from server_app.report.text import change, main_metric, number, score_cells
from server_app.summary import eligible_sites

Json = dict[str, Any]

_METRICS = {
    "loss": ("Test loss", "Cross-entropy per token or label, averaged over rows. Lower is better."),
    "accuracy": ("Accuracy", "The share of rows that got their own label. Higher is better."),
    "rouge1": ("ROUGE-1", "Words shared with the reference, as F1. Higher is better."),
    "rougeL": ("ROUGE-L", "The longest common word sequence, as F1. Higher is better."),
    "bertscore": ("BERTScore", "Likeness in meaning to the reference, as F1. Higher is better."),
}
_ACTIVITY = {"done": "training", "paused": "paused", "abstained": "no rows"}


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


def language_scores(summary: Json) -> Iterator[Section]:
    across = summary["across_languages"]
    for metric in across["before"]:
        name, meaning = _METRICS[metric]
        pairs = {lang: _pair(scores, metric) for lang, scores in summary["languages"].items()}
        rows = [
            [lang, f"{summary['languages'][lang]['rows']:,}", *_cells(*pair)]
            for lang, pair in pairs.items()
        ]
        footer = [
            [label, "", *_cells(*(across[m].get(metric, {}).get(key) for m in ("before", "after")))]
            for key, label in (("mean", "Mean"), ("spread", "Spread (standard deviation)"))
        ]
        complete = {k: (b, a) for k, (b, a) in pairs.items() if b is not None and a is not None}
        yield Section(
            f"{name} by language",
            f"{meaning} Each language pools its test rows from all sites.",
            plots.gains(complete, name) if complete else None,
            Table(["Language", "Test rows", "Before", "After", "Change"], rows, footer),
        )


def site_scores(summary: Json) -> Iterator[Section]:
    sites, metric = summary["sites"], main_metric(summary)
    pairs = {name: _pair(site, metric) for name, site in sites.items()}
    complete = {name: (b, a) for name, (b, a) in pairs.items() if b is not None and a is not None}
    rows = [
        [
            name,
            *_counts(site, knows_cuts="synthetic" not in summary),
            f"{site['steps']:,}",
            *score_cells(site, metric),
        ]
        for name, site in sites.items()
    ]
    text = f"Each site's test {metric} with the starting model and with its final predictor."
    if "synthetic" in summary:
        text = (
            "The accuracy on each site's test rows of a word classifier that has learnt from the "
            "whole pool (before), or from the far smaller result (after)."
        )
    if any(any(site["noise"].values()) for site in sites.values()):
        text += " After ± comes the standard deviation of the privacy noise."
    yield Section(
        "Sites",
        text,
        plots.gains(complete, _METRICS[metric][0])
        if complete and not summary["languages"]
        else None,
        Table(["Site", "Training rows", "Rows cut", "Steps", "Before", "After", "Change"], rows),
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


def validation(records: Sequence[Json]) -> Iterator[Section]:
    losses = by_round(records, "validation_loss")
    private = any("privacy" in record for record in records)
    if losses:
        yield Section(
            "Validation loss",
            "Each site's checks on its own validation rows, which decide when to pause or stop."
            + (" They carry privacy noise, unless those rows are public." if private else ""),
            plots.curves(losses, "validation loss"),
        )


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
    if None in site["rows"].values():
        return ["withheld", "withheld"]
    rows = f"{site['rows']['train']:,}" if site["rows"] else "n/a"
    return [rows, f"{sum(site['truncated'].values()):,}" if knows_cuts else "n/a"]


def _pair(scores: Json, metric: str) -> tuple[float | None, float | None]:
    return scores["before"].get(metric), scores["after"].get(metric)


def _cells(before: float | None, after: float | None) -> list[str]:
    return [number(before), number(after), change(before, after)]
