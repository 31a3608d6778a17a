"""Writes one page that needs no network and no other file, with the verdict first."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fedloom.errors import InputError
from fedloom.recipe.loading import differences
from fedloom.report.wording import counted
from fedloom.storage.files import write_atomically
from fedloom_api.studies.compared_jobs import Question, judge_study
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.report import methods, sites
from fedloom_api.studies.site_verdicts import SiteVerdicts, tally
from fedloom_api.studies.text import (
    baseline_words,
    idle_classifiers,
    site_sentence,
    withholding_note,
)
from server_app.report.sections import Json, Section
from server_app.report.template import render

_WARNINGS_SHOWN = 8


def write_study_report(folder: StudyFolder) -> None:
    summary = folder.read_summary()
    every = (methods.Results(folder, summary, partition) for partition in summary["partitions"])
    results = [one for one in every if one.of("methods")]
    by_site = {verdicts.partition: verdicts for verdicts in judge_study(folder, Question())}

    sections: list[Section] = []
    for one in results:
        sections += methods.verdict(one)
        sections += sites.overview(by_site[one.partition], one.suffix)
    for part in (
        methods.mean_and_tail,
        methods.spread_of_sites,
        methods.partition_map,
        methods.learning_curves,
        methods.cost,
    ):
        sections += [section for one in results for section in part(one)]
    for one in results:
        sections += methods.statistics(one)
        sections += sites.details(by_site[one.partition], one.suffix, folded=True)

    cells = summary["cells"]
    page = render(
        subject=f"the study {summary['study']}",
        headline=_headline(summary),
        figures={
            "Methods": str(len({cell["method"] for cell in cells})),
            "Partitions": str(len(summary["partitions"])),
            "Replicates": str(len({cell["replicate"] for cell in cells})),
            "Runs finished": f"{sum(c['status'] == 'completed' for c in cells)} of {len(cells)}",
        },
        warnings=[*idle_classifiers(cells), *_warnings(cells)],
        sections=sections,
        recipe=_settings(results),
    )
    write_atomically(folder.report, page)


def write_verdict_report(
    path: Path, verdicts: Sequence[SiteVerdicts], breaches: Sequence[str]
) -> None:
    def suffix(one: SiteVerdicts) -> str:
        return methods.suffix(one.partition if len(verdicts) > 1 else None)

    first = verdicts[0]
    headline = site_sentence(first, first.candidates[0])
    if len(verdicts) > 1 or len(first.candidates) > 1:
        harmful = {c for one in verdicts for c in one.candidates if tally(one.findings, c)["worse"]}
        who = f"Under {_listed(sorted(harmful))}, some are" if harmful else "Nobody is"
        headline = f"{who} clearly worse off than {baseline_words(first)}."
    notes = [note for one in verdicts for note in (*one.notes, *withholding_note(one))]
    page = render(
        subject="a verdict for each site",
        headline=headline if first.sites else first.notes[0],
        figures={},
        warnings=[*breaches, *dict.fromkeys(notes)],
        sections=[
            *(s for one in verdicts for s in sites.overview(one, suffix(one))),
            *(s for one in verdicts for s in sites.details(one, suffix(one), len(verdicts) > 1)),
        ],
        recipe="",
    )
    try:
        write_atomically(path, page)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None


def _headline(summary: Json) -> str:
    compared, baseline = summary["comparisons"], summary["baseline"]
    if summary["status"] == "running":
        return "This study has not finished, so it has no verdict yet."
    if not compared:
        return f"No other method has a finished run to compare with {baseline}."
    if all(one["verdict"] == "too few replicates" for one in compared):
        needed = max(one["replicates_needed"] for one in compared)
        return f"There are too few replicates to conclude anything. This study needs {needed}."
    if all(c.get("has_learnt") is False for c in summary["cells"] if c["status"] == "completed"):
        return "No method has been shown to learn anything that beats the commonest label."
    wins = Counter(one["method"] for one in compared if one["verdict"] == "helps")
    if not wins:
        return f"No method has been shown to serve the worst-off sites better than {baseline}."
    partitions, most = len(summary["partitions"]), max(wins.values())
    names = [method for method, count in wins.items() if count == most]
    where = f"On {most} of {partitions} partitions, " if partitions > 1 else ""
    failed = {one["method"] for one in compared if one["verdict"] == "fails"}
    but = [f" But {name} fails on another partition." for name in names if name in failed]
    return (
        f"{where}{_listed(names)} {'serves' if len(names) == 1 else 'serve'} the worst-off sites "
        f"better than {baseline}, at no cost to the average.{''.join(but)}"
    )


def _warnings(cells: Sequence[Json]) -> list[str]:
    found: Counter[str] = Counter()
    for cell in cells:
        place = f"{cell['method']} on {cell['partition']}"
        if cell["status"] == "failed":
            found[f"{place} failed: {cell['error'].splitlines()[0]}"] += 1
        elif cell.get("sites_missing"):
            found[f"{place} lacks some sites' scores, and is left out of the verdict."] += 1
    found.update(warning for cell in cells for warning in cell.get("warnings", ()))
    lines = [f"{text} ({counted(count, 'run')})" for text, count in found.items()]
    more = len(lines) - _WARNINGS_SHOWN
    return lines[:_WARNINGS_SHOWN] + [f"summary.json has {more} more."] * (more > 0)


def _settings(results: Sequence[methods.Results]) -> str:
    """One run's recipe, and how each method and partition departs from it."""
    firsts = {f"{m} on {one.partition}": jobs[0] for one in results for m, jobs in one.jobs.items()}
    if not firsts:
        return ""
    (name, base), *others = firsts.items()
    lines = [f"# {name}", base.output.recipe.read_text(encoding="utf-8")]
    for name, job in others:
        changes = differences(base.recipe, job.recipe).items()
        lines.append(f"# {name}: " + ", ".join(f"{k} = {new!r}" for k, (_, new) in changes))
    return "\n".join(lines)


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
