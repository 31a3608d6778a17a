"""The sentences and tables that a job's page and its closing text share."""

from collections.abc import Mapping
from typing import Any

from rich.filesize import decimal

from fedloom.report.table import Row, Table
from fedloom.report.wording import listed, number
from fedloom.scores import OF_SYNTHETIC_TEXT, Score
from server_app.outputs.estimates import Estimate, is_within_noise
from server_app.outputs.outcome import MOMENTS, Comparison, Outcome
from server_app.outputs.stored import StoredJob
from server_app.report import cohort, regression

_SETS = {
    "synthetic": "Synthetic",
    "random": "Random part of the pool",
    "pool": "Whole pool",
    "real": "Real rows",
}


def headline(job: StoredJob) -> str:
    if job.summary["status"] != "completed":
        return f"This job has not finished. Its status is: {job.summary['status']}."
    if statistics := job.summary.get("statistics"):
        return cohort.headline(statistics, len(job.summary["sites"]))
    if fit := job.summary.get("regression"):
        return regression.headline(fit, job.recipe.task)
    if not is_scored(job) and not job.summary["cost"]["steps"]:
        return "The job has finished. It neither trained nor scored a model."
    if not (facts := job.summary.get("synthetic")):
        return job.outcome.headline()
    made = f"{facts['rows']:,} synthetic texts, chosen from {facts['pool']:,}."
    score, sets = job.scores.main, facts["evaluation"]
    if not sets or sets["synthetic"].get(score.name) is None:
        return made
    chosen, others = (score.shown(sets[n][score.name], rough=True) for n in ("synthetic", "random"))
    return f"{made} They teach a classifier {chosen} {score}, and as many unchosen ones {others}."


def regression_notes(job: StoredJob) -> list[str]:
    sizes = [site["rows"] for site in job.summary["sites"].values() if not site.get("test_only")]
    held_out = sum(own.get(split) or 0 for own in sizes for split in ("validation", "test"))
    fit, data = job.summary["regression"], job.recipe.data
    held_out *= not data.test_path
    return list(regression.notes(fit, job.recipe.task, held_out, data.validation_share > 0))


def has_test_scores(job: StoredJob) -> bool:
    """A regression on all rows has none, and lacks nothing."""
    is_fitted = "regression" in job.summary
    return any("scores" in record for record in job.records) if is_fitted else is_scored(job)


def costs(job: StoredJob) -> dict[str, str]:
    cost, found = job.summary["cost"], {}
    if rounds := job.summary["rounds"]:
        found["Rounds to stop" if job.summary.get("stopped_early") else "Rounds"] = f"{rounds:,}"
    if best := job.summary.get("best_round"):
        found["Best round"] = f"{best:,}"
    if cost["steps"]:
        found |= {"Steps": f"{cost['steps']:,}", "Steps saved": f"{cost['steps_saved']:,}"}
    if cost["tokens"] and {"responses", "codes"} & set(job.recipe.task.traits.offers):
        found["Tokens"] = f"{cost['tokens']:,}"
    if time := cost["train_seconds"]:
        found["Training time"] = f"{time:,.0f} s" if time < 600 else f"{time / 60:,.0f} min"
    return found | {"Traffic": decimal(cost["bytes_up"] + cost["bytes_down"])}


def is_scored(job: StoredJob) -> bool:
    return any(record["stage"] in MOMENTS for record in job.records)


def score_cells(outcome: Outcome, one: Comparison) -> Row:
    """The reference, the result and the change. A noised score comes with its interval."""
    reference, result = (
        with_interval(one.score, x, if_noised=True) for x in (one.reference, one.result)
    )
    if not (outcome.has_start or (outcome.against_commonest and one.score == outcome.score)):
        return {"Result": result}
    if not outcome.against_commonest:
        return {"Before": reference, "After": result, "Change": _change(one)}
    if one.score == outcome.score:
        return {"Commonest label": reference, "Result": result, "Gain": _change(one)}
    return {"Result": result}  # a new head's scores are no reference


def site_name(job: StoredJob, site: str) -> str:
    return f"{site} (test only)" if site in job.recipe.federation.test_only else site


def score_notes(outcome: Outcome) -> list[str]:
    notes = [f"At {listed(sites)}, {why}." for why, sites in outcome.unjudged().items()]
    shown = [outcome.overall, *outcome.sites.values()]
    if any(one.result and one.result.is_noised for one in shown):
        notes.append("In brackets are the 95% intervals of scores that carry privacy noise.")
    return notes


def shown(score: Score, value: float | None) -> str:
    return "n/a" if value is None else score.shown(value)


def with_interval(score: Score, one: Estimate | None, if_noised: bool = False) -> str:
    if one is None or one.interval is None or (if_noised and not one.is_noised):
        return shown(score, one.value if one else None)
    figures = (score.shown(x, rough=if_noised) for x in (one.value, *one.interval))
    return "{} ({} to {})".format(*figures)


def interval_below(text: str) -> str:
    """For a page's table, which would otherwise be too wide to show its last column."""
    return text.replace(" (", "\n(")


def gain_text(score: Score, gain: Estimate | None) -> str:
    if gain is None:
        return "n/a"
    size = "not measurable" if is_within_noise(gain) else _signed(score, gain.value)
    ends = [_signed(score, end).split()[0] for end in gain.interval or ()]  # without the unit
    return f"{size} ({' to '.join(ends)})" if ends else size


def _signed(score: Score, difference: float) -> str:
    return ("-" if difference < 0 else "+") + score.amount(difference)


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
    scores = [score for score in OF_SYNTHETIC_TEXT if score.name in evaluation["synthetic"]]
    rows = [
        [title, f"{own['rows']:,}", *(shown(score, own.get(score.name)) for score in scores)]
        for key, title in _SETS.items()
        if (own := evaluation.get(key))
    ]
    return Table(["Learnt from", "Texts", *(score.title for score in scores)], rows)


def largest_epsilon(job: StoredJob, key: str) -> str | None:
    spends = [site["privacy"] or {} for site in job.summary["sites"].values()]
    totals = [spend[key] for spend in spends if key in spend]
    return "unbounded" if None in totals else number(max(totals)) if totals else None
