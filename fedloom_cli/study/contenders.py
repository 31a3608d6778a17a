"""Finds the jobs that a verdict compares: a study's cells, or output folders of the same sites."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedloom.errors import InputError, JobError, suggestion
from fedloom_cli.study.folder import StudyFolder
from fedloom_cli.study.site_scores import ScoredJob
from fedloom_cli.study.site_verdicts import START, Jobs, SiteVerdicts, judge_sites
from fedloom_cli.study.tails import leading_first
from server_app.outputs import OutputFolder


@dataclass(frozen=True)
class Question:
    """What is left out is chosen: training alone or else the start, all others, the main score."""

    baseline: str | None = None
    candidates: Sequence[str] = ()
    score: str | None = None


def judge_study(folder: StudyFolder, question: Question) -> list[SiteVerdicts]:
    """For each partition that has a finished run of the baseline and of a candidate."""
    cells = folder.read_summary()["cells"]
    for name in (question.baseline or START, *question.candidates):
        _require_known(name, [START, *dict.fromkeys(cell["method"] for cell in cells)])
    found = []
    for partition in dict.fromkeys(cell["partition"] for cell in cells):
        jobs: dict[str, dict[int, ScoredJob]] = {}
        for cell in cells:
            if cell["partition"] == partition and cell["status"] == "completed" and cell["scores"]:
                job = ScoredJob(folder.job(partition, cell["method"], cell["replicate"]))
                jobs.setdefault(cell["method"], {})[cell["replicate"]] = job
        if jobs and {question.baseline or START, *question.candidates} <= {START, *jobs}:
            found.append(_judge(jobs, question, partition))
    return found


def judge_jobs(folders: Sequence[Path], question: Question) -> SiteVerdicts:
    """A job goes by its folder's name."""
    jobs: dict[str, ScoredJob] = {}
    for folder in folders:
        if folder.name in (START, *jobs):
            raise InputError(f"The name {folder.name!r} is taken. Rename {folder}.")
        jobs[folder.name] = job = ScoredJob(OutputFolder(folder))
        if "sites" not in job.summary:
            raise InputError(f"{folder} holds a study. Give it alone, or give jobs' folders only.")
        if job.summary["status"] != "completed":
            raise JobError(
                f"The job in {folder} has not finished. Its status is: {job.summary['status']}."
            )
    (first_name, first), *others = jobs.items()
    for name, job in others:
        if _sites_of(job) != _sites_of(first):
            raise InputError(
                f"{first_name} and {name} did not run on the same task and sites, so their scores "
                "cannot be compared. Give both the same [task], [data], [partition], seed and "
                "eval.subgroup, and in simulation make both private or neither."
            )
    return _judge({name: {0: job} for name, job in jobs.items()}, question)


def _judge(jobs: Jobs, question: Question, partition: str | None = None) -> SiteVerdicts:
    firsts = {name: next(iter(runs.values())) for name, runs in jobs.items()}
    alone = [
        name
        for name, job in firsts.items()
        if job.role == "alone" and name not in question.candidates and len(jobs) > 1
    ]
    baseline = question.baseline or next(iter(alone), START)
    candidates = list(question.candidates) or [name for name in jobs if name != baseline]
    _require_known(baseline, [START, *jobs])
    for name in candidates:
        _require_known(name, list(jobs))
    if not candidates or baseline in candidates:
        raise InputError(f"{baseline} is the baseline, and cannot be compared with itself.")

    job = firsts[candidates[0]]
    offered = leading_first(s for r in job.replies("after").values() for s in r["scores"]["means"])
    if not offered:
        raise InputError(f"{candidates[0]} has no test scores. Give its sites test rows.")
    score = question.score or offered[0]
    if score not in offered:
        raise InputError(f"There is no score {score!r}. {suggestion(score, offered)}")
    is_redrawn = max(map(len, jobs.values())) > 1 and _has_drawn_sites(job)
    return judge_sites(jobs, score, baseline, candidates, is_redrawn, partition)


def _require_known(name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise InputError(f"There is no job or method {name!r} here. {suggestion(name, known)}")


def _has_drawn_sites(job: ScoredJob) -> bool:
    """Whether the seed decides what a site holds, and not a column, a file or a home language."""
    is_numbered = all(re.fullmatch(r"site-\d+", site) for site in job.summary["sites"])
    return is_numbered and job.recipe.partition.kind not in ("column", "language")


def _sites_of(job: ScoredJob) -> object:
    """Equal for two jobs whose sites of one name are the same site, asked the same thing."""
    recipe = job.recipe
    task = recipe.task.kind, recipe.task.label_columns, sorted(recipe.task.label_set)
    if recipe.data.path is None:  # a real federation
        return task, recipe.data.name
    if recipe.privacy:  # its outputs hold no hash of the rows
        return task, recipe.data, recipe.partition, recipe.simulation.split_key
    return task, job.output.read_partition()["fingerprint"]
