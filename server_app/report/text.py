"""A job's figures as text and small tables, for the terminal and the report."""

from collections.abc import Iterator, Sequence
from itertools import starmap
from statistics import fmean
from typing import Any

from fedloom.wording import counted
from server_app.outputs import OutputFolder

Json = dict[str, Any]

_SETS = {
    "synthetic": "Synthetic",
    "random": "Random part of the pool",
    "pool": "Whole pool",
    "real": "Real rows",
}
_MEASURES = {
    "accuracy": "Accuracy",
    "macro_f1": "Macro-F1",
    "mauve": "MAUVE",
    "entity_f1": "Entity F1",
    "code_distance": "Code distance",
    "copied": "Copied",
    "partly_copied": "Partly copied",
}


def main_metric(summary: Json) -> str:
    scored = any("accuracy" in site["before"] | site["after"] for site in summary["sites"].values())
    return "accuracy" if scored else "loss"


def change(before: float | None, after: float | None, metric: str = "loss") -> str:
    if metric in ("accuracy", "macro_f1") and before is not None and after is not None:
        return f"{after - before:+.3f}"
    return f"{after / before - 1:+.1%}" if before and after is not None else "n/a"


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def score_cells(scores: Json, metric: str) -> list[str]:
    """Before, after and the change. A noisy score comes with the noise's standard deviation."""
    values = [scores[moment].get(metric) for moment in ("before", "after")]
    noises = [scores.get("noise", {}).get(moment) for moment in ("before", "after")]
    cells = [
        f"{value:.2f} ± {noise[metric]:.2f}" if noise else number(value)
        for value, noise in zip(values, noises, strict=True)
    ]
    return [*cells, change(values[0], values[1], metric)]


def comparison(evaluation: Json) -> list[list[str]]:
    """Synthetic text beside its yardsticks, as a table with its header."""
    measures = [name for name in _MEASURES if name in evaluation["synthetic"]]
    rows = [
        [title, f"{scores['rows']:,}", *(number(scores.get(name)) for name in measures)]
        for key, title in _SETS.items()
        if (scores := evaluation.get(key))
    ]
    return [["Learnt from", "Texts", *(_MEASURES[name] for name in measures)], *rows]


def aligned(rows: Sequence[Sequence[str]], left: int = 1, gap: int = 3) -> list[str]:
    """The first `left` columns hold words, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        return cell.ljust(widths[column]) if column < left else cell.rjust(widths[column])

    return [(" " * gap).join(starmap(padded, enumerate(row))).rstrip() for row in rows]


def spends_of(summary: Json) -> list[Json]:
    return [site["privacy"] for site in summary["sites"].values() if site["privacy"]]


def largest_epsilon(spends: list[Json]) -> str:
    totals = [spend["epsilon"] for spend in spends]
    return "unbounded" if None in totals else number(max(totals))


def closing_text(output: OutputFolder) -> str:
    summary = output.read_summary()
    evaluation = summary.get("synthetic", {}).get("evaluation")
    table = comparison(evaluation) if evaluation else _scores(summary)
    cost = summary["cost"]
    saved = f" ({cost['steps_saved']:,} saved by pausing)" if cost["steps_saved"] else ""
    work = f"{cost['steps']:,} steps{saved}"
    if cost["tokens"] is not None and (output.path / "adapter").exists():
        work += f", {cost['tokens']:,} tokens"
    if spends := spends_of(summary):
        this_job, all_jobs = number(max(s["job_epsilon"] for s in spends)), largest_epsilon(spends)
        work += f".\nLargest epsilon at a site: {this_job} in this job, {all_jobs} in all its jobs"
    lines = ["", *aligned(table), "", f"{counted(summary['rounds'], 'round')}, {work}."]
    return "\n".join([*lines, *_results(output, summary), f"Report:  {output.report}"])


def _scores(summary: Json) -> list[list[str]]:
    metric = main_metric(summary)
    groups: Json = dict(summary["languages"] or summary["sites"])
    means = {}
    for moment in ("before", "after"):
        values = [v for scores in groups.values() if (v := scores[moment].get(metric)) is not None]
        means[moment] = {metric: fmean(values) if values else None}
    rows = [
        [name, *score_cells(scores, metric)] for name, scores in [*groups.items(), ("mean", means)]
    ]
    return [[f"Test {metric}", "before", "after", "change"], *rows]


def _results(output: OutputFolder, summary: Json) -> Iterator[str]:
    held = [name for name in ("adapter", "model") if (output.path / name).exists()]
    yield from (f"{name.capitalize() + ':':<8} {output.path / name}" for name in held)
    if "synthetic" in summary:
        yield f"Text:    {output.synthetic}"
    elif not held:
        yield f"Each site has its own result: `fedloom export KIT --job {summary['job']}` there."
