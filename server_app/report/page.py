"""Writes report.html: one page that needs no network and no other file."""

from fedloom.recipe.loading import load_recipe
from fedloom.storage.files import write_atomically
from server_app.outputs.curves import drowned_checks
from server_app.outputs.folder import OutputFolder
from server_app.outputs.outcome import Outcome
from server_app.report import sections
from server_app.report.levels import levels
from server_app.report.privacy import privacy
from server_app.report.sections import Json
from server_app.report.synthetic import synthetic
from server_app.report.template import render
from server_app.report.text import largest_epsilon, spends_of


def write_report(output: OutputFolder) -> None:
    summary, records = output.read_summary(), output.read_metrics()
    recipe = load_recipe(output.recipe)
    outcome = Outcome(recipe, list(summary["sites"]), records)
    page = render(
        subject=f"{recipe.method.name} on {recipe.task.model}, {len(summary['sites'])} sites",
        headline=_headline(summary, outcome),
        figures=_figures(summary, counts_tokens=not recipe.task.traits.scores),
        warnings=[*filter(None, [summary.get("error")]), *summary["warnings"]],
        sections=[
            *synthetic(recipe, summary, output),
            *sections.language_scores(summary, outcome),
            *sections.site_scores(summary, outcome),
            *levels(summary, drowned_checks(recipe, records)),
            *privacy(recipe, summary),
            *sections.activity(summary, records, recipe.samples_sites),
            *sections.validation(recipe, records),
            *sections.composition(
                output.read_partition(), "label" if recipe.task.traits.labelled else "language"
            ),
            *sections.merging(recipe.lora.merge, records),
        ],
        recipe=output.recipe.read_text(encoding="utf-8"),
    )
    write_atomically(output.report, page)


def _headline(summary: Json, outcome: Outcome) -> str:
    if summary["status"] != "completed":
        return f"This job has not finished. Its status is: {summary['status']}."
    if facts := summary.get("synthetic"):
        return _synthetic_headline(facts)
    return outcome.headline()


def _synthetic_headline(facts: Json) -> str:
    made = f"{facts['rows']:,} synthetic texts, chosen from {facts['pool']:,}."
    scores = {name: one.get("accuracy") for name, one in (facts["evaluation"] or {}).items()}
    if scores.get("synthetic") is None:
        return made
    return (
        f"{made} They teach a classifier {scores['synthetic']:.0%} accuracy, and as many "
        f"unchosen ones {scores['random']:.0%}."
    )


def _figures(summary: Json, counts_tokens: bool) -> dict[str, str]:
    cost = summary["cost"]
    seconds = cost["train_seconds"]
    figures = {
        "Rounds to stop" if summary.get("stopped_early") else "Rounds": f"{summary['rounds']:,}",
        "Steps": f"{cost['steps']:,}",
        "Steps saved": f"{cost['steps_saved']:,}",
    }
    if seconds is not None and counts_tokens:
        figures["Tokens"] = f"{cost['tokens']:,}"
    if seconds is not None:
        figures["Training time"] = (
            f"{seconds:,.0f} s" if seconds < 600 else f"{seconds / 60:,.0f} min"
        )
    if spends := spends_of(summary):
        figures["Largest epsilon"] = largest_epsilon(spends)
    return figures | {"Traffic": _size(cost["bytes_up"] + cost["bytes_down"])}


def _size(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
