"""Tells whether joining was worth it, from what `--compare` has added to a summary."""

from collections.abc import Mapping
from typing import Any

from fedloom.report.table import Table
from fedloom.report.wording import counted
from server_app.outputs.comparison import WAYS
from server_app.outputs.estimates import Estimate, gain, standing
from server_app.outputs.stored import StoredJob
from server_app.report.text import with_interval

_ALL = "all rows"
_WORDS = {"better": "better than", "worse": "worse than", "unclear": "not clearly different from"}

Ways = dict[str, Estimate | None]


def closing_lines(job: StoredJob) -> list[str]:
    rows = estimates(job)
    return (
        [f"Was it worth joining? {finding(job, rows)}", "", table(job, rows).text(), ""]
        if rows
        else []
    )


def estimates(job: StoredJob) -> list[tuple[str, Ways]]:
    """Each site's, and last that of all rows."""
    if not (found := job.summary.get("comparison_estimates")):
        return []
    named = [*found["sites"].items(), (_ALL, found["all_rows"])]
    return [(name, {way: _estimate(ways[way]) for way in WAYS}) for name, ways in named]


def _estimate(one: Mapping[str, Any] | None) -> Estimate | None:
    return Estimate(one["value"], one["interval"] and tuple(one["interval"])) if one else None


def table(job: StoredJob, rows: list[tuple[str, Ways]]) -> Table:
    score = job.scores.main
    body = [[name, *(with_interval(score, one) for one in ways.values())] for name, ways in rows]
    return Table([f"Test {score}", *map(str.capitalize, WAYS)], body)


def finding(job: StoredJob, rows: list[tuple[str, Ways]]) -> str:
    def against(ways: Ways, other: str) -> str:
        ours, theirs = ways["federated"], ways[other]
        return standing(ours and theirs and gain(ours, theirs, job.scores.main.sign))

    *sites, overall = (ways for _, ways in rows)
    alone, pooled = (_WORDS.get(against(overall, way)) for way in ("alone", "pooled"))
    if not (alone and pooled):
        return f"The test {job.scores.main} is missing, or is all privacy noise."
    each = [against(ways, "alone") for ways in sites]
    return (
        f"Over all test rows, the federated result is {alone} training alone, and {pooled} "
        f"pooling the rows. Of {counted(len(each), 'site')}, {each.count('better')} clearly gained "
        f"by joining and {each.count('worse')} clearly lost."
    )


def how_compared(job: StoredJob) -> str:
    steps = job.summary["comparison_estimates"]["steps"]
    text = (
        "All three are scored on the same test rows of each site, with 95% intervals. They took "
        f"{steps['alone']:,}, {steps['federated']:,} and {steps['pooled']:,} steps."
    )
    if job.recipe.privacy:
        text += (
            " Alone and pooled were trained and scored without privacy, so the job's epsilon "
            "covers neither their figures nor the folder comparison."
        )
    return text
