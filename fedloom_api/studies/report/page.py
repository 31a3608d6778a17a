"""Writes one page that needs no network and no other file, with the verdict first."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fedloom.errors import file_errors
from fedloom.recipe.loading import differences
from fedloom.report.page import Page, Section
from fedloom.report.wording import counted
from fedloom_api.studies import text
from fedloom_api.studies.compared_jobs import Question, judge_study
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.report import methods, sites
from fedloom_api.studies.site_verdicts import SiteVerdicts, tally

_WARNINGS_SHOWN = 8


def write_study_report(folder: StudyFolder) -> None:
    summary = folder.read_summary()
    cells, names = summary["cells"], summary["partitions"]
    partitions = [one for n in names if (one := methods.Partition(folder, summary, n)).methods]
    by_site = {verdicts.partition: verdicts for verdicts in judge_study(folder, Question())}
    parts: list[Callable[[methods.Partition], Iterable[Section]]] = [
        lambda one: [*methods.verdict(one), *sites.overview(by_site[one.name])],
        methods.mean_and_tail,
        methods.spread_of_sites,
        methods.composition,
        methods.learning_curves,
        methods.cost,
        methods.statistics,
        lambda one: [replace(section, folded=True) for section in sites.details(by_site[one.name])],
    ]
    sections = [
        replace(section, title=f"{section.title} ({one.name})") if len(names) > 1 else section
        for part in parts
        for one in partitions
        for section in part(one)
    ]
    Page(
        subject=f"the study {summary['study']}",
        headline=_headline(summary),
        facts={
            "Methods": str(len({cell["method"] for cell in cells})),
            "Partitions": str(len(names)),
            "Replicates": str(len({cell["replicate"] for cell in cells})),
            "Runs finished": f"{sum(c['status'] == 'completed' for c in cells)} of {len(cells)}",
        },
        warnings=[*text.idle_classifiers(cells), *_warnings(cells)],
        sections=sorted(sections, key=lambda section: section.folded),
        recipe=_settings(partitions),
    ).write(folder.report)


def write_verdict_report(
    path: Path, verdicts: Sequence[SiteVerdicts], breaches: Sequence[str]
) -> None:
    first = verdicts[0]
    headline = text.site_sentence(first, first.candidates[0])
    if len(verdicts) > 1 or len(first.candidates) > 1:
        harmful = {c for one in verdicts for c in one.candidates if tally(one.findings, c)["worse"]}
        who = f"Under {_listed(sorted(harmful))}, some are" if harmful else "Nobody is"
        headline = f"{who} clearly worse off than {text.baseline_words(first)}."
    notes = [note for one in verdicts for note in (*one.notes, *text.withholding_note(one))]
    sections = [
        replace(section, title=f"{section.title} ({one.partition})", folded=part is sites.details)
        if len(verdicts) > 1
        else section
        for part in (sites.overview, sites.details)
        for one in verdicts
        for section in part(one)
    ]
    headline = headline if first.sites else first.notes[0]
    warnings = [*breaches, *dict.fromkeys(notes)]
    with file_errors(f"Cannot write {path}"):
        Page("a verdict for each site", headline, warnings, sections).write(path)


def _headline(summary: text.Record) -> str:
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


def _warnings(cells: Sequence[text.Record]) -> list[str]:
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


def _settings(partitions: Sequence[methods.Partition]) -> str:
    """One run's recipe, and how each method and partition departs from it."""
    firsts = {f"{m} on {one.name}": jobs[0] for one in partitions for m, jobs in one.jobs.items()}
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
