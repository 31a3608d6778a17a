"""Writes a job's report.html. A section appears if the results hold something for it."""

from rich.filesize import decimal

from fedloom.recipe.task_kinds import NO_MODEL
from fedloom.report.page import Page
from fedloom.report.wording import counted
from server_app.outputs.folder import OutputFolder
from server_app.outputs.stored import StoredJob
from server_app.report import privacy, scores, synthetic, training
from server_app.report.text import headline, largest_epsilon

_SECTIONS = (
    synthetic.usefulness,
    synthetic.making,
    scores.by_language,
    scores.by_site,
    training.levels,
    privacy.guarantee,
    training.activity,
    training.validation,
    training.composition,
    training.merging,
)


def write_report(output: OutputFolder) -> None:
    job = StoredJob(output)
    summary, recipe = job.summary, job.recipe
    model = "" if recipe.task.model == NO_MODEL else f" on {recipe.task.model}"
    Page(
        subject=f"{recipe.method.name}{model}, {counted(len(summary['sites']), 'site')}",
        headline=headline(job),
        facts=_facts(job),
        warnings=[*filter(None, [summary.get("error")]), *summary["warnings"]],
        sections=[section for part in _SECTIONS for section in part(job)],
        recipe=output.recipe.read_text(encoding="utf-8"),
    ).write(output.report)


def _facts(job: StoredJob) -> dict[str, str]:
    summary, cost, facts = job.summary, job.summary["cost"], {}
    if summary["rounds"]:
        facts["Rounds to stop" if summary.get("stopped_early") else "Rounds"] = (
            f"{summary['rounds']:,}"
        )
    if cost["steps"]:
        facts |= {"Steps": f"{cost['steps']:,}", "Steps saved": f"{cost['steps_saved']:,}"}
    if cost["tokens"] and job.recipe.task.traits.counts_tokens:
        facts["Tokens"] = f"{cost['tokens']:,}"
    if time := cost["train_seconds"]:
        facts["Training time"] = f"{time:,.0f} s" if time < 600 else f"{time / 60:,.0f} min"
    if epsilon := largest_epsilon(job, "epsilon"):
        facts["Largest epsilon"] = epsilon
    return facts | {"Traffic": decimal(cost["bytes_up"] + cost["bytes_down"])}
