"""A job's figures as text and small tables, for the terminal and the report."""

from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

from fedloom.recipe.loading import load_recipe
from fedloom.report.wording import counted, listed
from server_app.outputs.curves import RISING_LOSS
from server_app.outputs.estimates import Estimate, direction
from server_app.outputs.folder import OutputFolder
from server_app.outputs.outcome import Comparison, Outcome

Json = dict[str, Any]

ALL_ROWS = "all rows"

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


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def score_header(outcome: Outcome) -> list[str]:
    if outcome.against_commonest:
        return ["commonest label", "result", "gain"]
    return ["before", "after", "change"]


def score_cells(one: Comparison) -> list[str]:
    """The reference, the result and the change. A noised score comes with its interval."""
    return [_score(one.reference), _score(one.result), _change(one)]


def score_notes(outcome: Outcome) -> list[str]:
    notes = [f"At {listed(sites)}, {why}." for why, sites in outcome.unjudged().items()]
    shown = [outcome.overall, *outcome.sites.values()]
    if any(one.result and one.result.is_noised for one in shown):
        notes.append("In brackets are the 95% intervals of scores that carry privacy noise.")
    return notes


def _score(one: Estimate | None) -> str:
    if one and one.is_noised and one.interval:
        return f"{one.value:.2f} ({one.interval[0]:.2f} to {one.interval[1]:.2f})"
    return number(one.value if one else None)


def _change(one: Comparison) -> str:
    if one.gain is None or one.reference is None:
        return "not measurable" if one.is_noised else "n/a"
    if one.verdict == "not measurable":
        return one.verdict
    difference = one.gain.value * direction(one.score) + 0.0  # which turns -0 into 0
    is_relative = one.score != "accuracy" and one.reference.value
    shown = f"{difference / one.reference.value:+.1%}" if is_relative else f"{difference:+.3f}"
    return f"{shown} (could be chance)" if one.verdict == "unclear" and difference else shown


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
    outcome = Outcome(load_recipe(output.recipe), list(summary["sites"]), output.read_metrics())
    scores = aligned(comparison(evaluation)) if evaluation else _scores(outcome)
    if "synthetic" not in summary:
        scores = [outcome.headline(), "", *scores]
    scores += [f"Warning: {w}" for w in summary["warnings"] if w.startswith(RISING_LOSS)]
    cost = summary["cost"]
    saved = f" ({cost['steps_saved']:,} saved by pausing)" if cost["steps_saved"] else ""
    work = f"{cost['steps']:,} steps{saved}"
    if cost["tokens"] is not None and (output.path / "adapter").exists():
        work += f", {cost['tokens']:,} tokens"
    if spends := spends_of(summary):
        this_job, all_jobs = number(max(s["job_epsilon"] for s in spends)), largest_epsilon(spends)
        work += f".\nLargest epsilon at a site: {this_job} in this job, {all_jobs} in all its jobs"
    lines = ["", *scores, "", f"{counted(summary['rounds'], 'round')}, {work}."]
    return "\n".join([*lines, *_results(output, summary), f"Report:  {output.report}"])


def _scores(outcome: Outcome) -> list[str]:
    languages = {} if outcome.against_commonest else outcome.languages(outcome.score)
    named = [*(languages or outcome.sites).items(), (ALL_ROWS, outcome.overall)]
    header = [f"Test {outcome.score}", *score_header(outcome)]
    rows = [[name, *score_cells(one)] for name, one in named]
    return [*aligned([header, *rows]), *score_notes(outcome)]


def _results(output: OutputFolder, summary: Json) -> Iterator[str]:
    held = [name for name in ("adapter", "model") if (output.path / name).exists()]
    yield from (f"{name.capitalize() + ':':<8} {output.path / name}" for name in held)
    if "synthetic" in summary:
        yield f"Text:    {output.synthetic}"
    elif not held:
        yield f"Each site has its own result: `fedloom export KIT --job {summary['job']}` there."
