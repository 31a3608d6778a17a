"""A job's closing text, and the sentences and tables that its page shares with it."""

from collections.abc import Mapping
from typing import Any

from fedloom.report.table import Row, Table
from fedloom.report.wording import counted, listed, number
from fedloom.scores import BUILT_IN, Score
from server_app.outputs.curves import RISING_LOSS
from server_app.outputs.estimates import Estimate, is_within_noise
from server_app.outputs.folder import OutputFolder
from server_app.outputs.outcome import Comparison, Outcome
from server_app.outputs.stored import StoredJob

_SETS = {
    "synthetic": "Synthetic",
    "random": "Random part of the pool",
    "pool": "Whole pool",
    "real": "Real rows",
}
_TITLES = {"mauve": "MAUVE", "entity_f1": "Entity F1"}  # where the name alone makes a poor one


def closing_text(output: OutputFolder) -> str:
    job = StoredJob(output)
    summary, outcome, cost = job.summary, job.outcome, job.summary["cost"]
    lines = ["", headline(job), ""]
    if evaluation := summary.get("synthetic", {}).get("evaluation"):
        lines.append(comparison(evaluation).text())
    else:
        languages = {} if outcome.against_commonest else outcome.languages(outcome.score)
        named = [*(languages or outcome.sites).items(), ("all rows", outcome.overall)]
        rows = [{f"Test {outcome.score}": n, **score_cells(outcome, one)} for n, one in named]
        lines += [Table.of(rows).text(), *score_notes(outcome)]
    lines += [f"Warning: {w}" for w in summary["warnings"] if w.startswith(RISING_LOSS)] + [""]
    if cost["steps"]:
        saved = f" ({cost['steps_saved']:,} saved by pausing)" if cost["steps_saved"] else ""
        tokens = f", {count:,} tokens" if (count := counted_tokens(job)) else ""
        lines.append(
            f"{counted(summary['rounds'], 'round')}, {cost['steps']:,} steps{saved}{tokens}."
        )
    if spent := largest_epsilon(job, "job_epsilon"):
        in_all = largest_epsilon(job, "epsilon")
        lines.append(f"Largest epsilon at a site: {spent} in this job, {in_all} in all its jobs.")
    places = {
        "Adapter:": output.path / "adapter",
        "Model:": output.path / "model",
        "Text:": output.synthetic,
    }
    held = [f"{name:<8} {path}" for name, path in places.items() if path.exists()]
    if not held and cost["steps"]:
        held = [f"Each site has its own result: `fedloom export KIT --job {summary['job']}` there."]
    return "\n".join([*lines, *held, f"Report:  {output.report}"])


def headline(job: StoredJob) -> str:
    if job.summary["status"] != "completed":
        return f"This job has not finished. Its status is: {job.summary['status']}."
    if not (facts := job.summary.get("synthetic")):
        return job.outcome.headline()
    made = f"{facts['rows']:,} synthetic texts, chosen from {facts['pool']:,}."
    score, sets = job.scores.main, facts["evaluation"]
    if not sets or sets["synthetic"].get(score.name) is None:
        return made
    chosen, others = (score.shown(sets[n][score.name], rough=True) for n in ("synthetic", "random"))
    return f"{made} They teach a classifier {chosen} {score}, and as many unchosen ones {others}."


def score_cells(outcome: Outcome, one: Comparison) -> Row:
    """The reference, the result and the change. A noised score comes with its interval."""
    reference, result = _cell(one.score, one.reference), _cell(one.score, one.result)
    if not outcome.against_commonest:
        return {"Before": reference, "After": result, "Change": _change(one)}
    if one.score == outcome.score:
        return {"Commonest label": reference, "Result": result, "Gain": _change(one)}
    return {"Result": result}  # a new head's scores are no reference


def score_notes(outcome: Outcome) -> list[str]:
    notes = [f"At {listed(sites)}, {why}." for why, sites in outcome.unjudged().items()]
    shown = [outcome.overall, *outcome.sites.values()]
    if any(one.result and one.result.is_noised for one in shown):
        notes.append("In brackets are the 95% intervals of scores that carry privacy noise.")
    return notes


def shown(score: Score, value: float | None) -> str:
    return "n/a" if value is None else score.shown(value)


def with_interval(score: Score, one: Estimate | None, rough: bool = False) -> str:
    if one is None or one.interval is None:
        return shown(score, one.value if one else None)
    return "{} ({} to {})".format(*(score.shown(x, rough) for x in (one.value, *one.interval)))


def gain_text(score: Score, gain: Estimate | None) -> str:
    if gain is None:
        return "n/a"
    size = "not measurable" if is_within_noise(gain) else _signed(score, gain.value)
    ends = [_signed(score, end).split()[0] for end in gain.interval or ()]  # without the unit
    return f"{size} ({' to '.join(ends)})" if ends else size


def _signed(score: Score, difference: float) -> str:
    return ("-" if difference < 0 else "+") + score.amount(difference)


def _cell(score: Score, one: Estimate | None) -> str:
    if one and not one.is_noised:
        return score.shown(one.value)
    return with_interval(score, one, rough=True)


def _change(one: Comparison) -> str:
    if one.gain is None or one.reference is None:
        return "not measurable" if one.is_noised else "n/a"
    if one.verdict == "not measurable":
        return one.verdict
    difference = one.gain.value * one.score.sign + 0.0  # which turns -0 into 0
    text = _signed(one.score, difference)
    if not one.score.percent and one.reference.value > 0:
        text = f"{difference / one.reference.value:+.1%}"
    return f"{text} (could be chance)" if one.verdict == "unclear" and difference else text


def comparison(evaluation: Mapping[str, Any]) -> Table:
    """Synthetic text beside its yardsticks."""
    names = sorted(evaluation["synthetic"], key=lambda name: name not in BUILT_IN)
    rows = [
        {"Learnt from": title, "Texts": f"{own['rows']:,}"}
        | dict(_measure(name, own.get(name)) for name in names if name != "rows")
        for key, title in _SETS.items()
        if (own := evaluation.get(key))
    ]
    return Table.of(rows)


def _measure(name: str, value: float | None) -> tuple[str, str]:
    if score := BUILT_IN.get(name):
        return score.title, shown(score, value)
    return _TITLES.get(name, name.replace("_", " ").capitalize()), number(value)


def counted_tokens(job: StoredJob) -> int | None:
    """A task that reads no text counts its rows there."""
    return job.summary["cost"]["tokens"] if (job.output.path / "adapter").exists() else None


def largest_epsilon(job: StoredJob, key: str) -> str | None:
    totals = [site["privacy"][key] for site in job.summary["sites"].values() if site["privacy"]]
    return "unbounded" if None in totals else number(max(totals)) if totals else None
