"""Finds the jobs that a verdict compares: a study's cells, or output folders of the same sites."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from fedloom.errors import InputError, JobError, suggestion
from fedloom.scores.job import guess_for, names_in
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.privacy_cost import with_privacy_cost
from fedloom_api.studies.site_scores import ScoredJob
from fedloom_api.studies.site_verdicts import GUESS, START, Jobs, SiteVerdicts, judge_sites
from server_app.outputs.folder import OutputFolder


@dataclass(frozen=True)
class Question:
    """What is left out is chosen: the fairest baseline, all the others, and the main score."""

    baseline: str | None = None
    candidates: Sequence[str] = ()
    score: str | None = None


def judge_study(folder: StudyFolder, question: Question) -> list[SiteVerdicts]:
    """For each partition that has a finished run of the baseline and of a candidate."""
    cells = folder.read_summary()["cells"]
    for name in (question.baseline or START, *question.candidates):
        _require_known(name, [START, GUESS, *dict.fromkeys(cell["method"] for cell in cells)])
    found = []
    for partition in dict.fromkeys(cell["partition"] for cell in cells):
        jobs: dict[str, dict[int, ScoredJob]] = {}
        for cell in cells:
            if cell["partition"] == partition and cell["status"] == "completed" and cell["scores"]:
                job = ScoredJob(folder.job(partition, cell["method"], cell["replicate"]))
                jobs.setdefault(cell["method"], {})[cell["replicate"]] = job
        if jobs and {question.baseline or START, *question.candidates} <= {START, GUESS, *jobs}:
            found.append(_judge(jobs, question, partition))
    return found


def judge_jobs(folders: Sequence[Path], question: Question) -> SiteVerdicts:
    """A job goes by its folder's name."""
    jobs: dict[str, ScoredJob] = {}
    for folder in folders:
        if folder.name in (START, GUESS, *jobs):
            raise InputError(f"The name {folder.name!r} is taken. Rename {folder}.")
        jobs[folder.name] = job = ScoredJob(OutputFolder(folder))
        if "sites" not in job.summary:
            raise InputError(f"{folder} holds a study. Give it alone, or give jobs' folders only.")
        if job.summary["status"] != "completed":
            raise JobError(
                f"The job in {folder} has not finished. Its status is: {job.summary['status']}."
            )
    plain = [name for name, job in jobs.items() if job.recipe.privacy is None]
    for (one_name, one), (name, job) in combinations(jobs.items(), 2):
        is_mixed = (one_name in plain) != (name in plain)
        if _sites_of(one, is_mixed) != _sites_of(job, is_mixed):
            raise InputError(
                f"{one_name} and {name} did not run on the same task and sites, so their scores "
                "cannot be compared. Give both the same [task], [data], [partition], seed and "
                "eval.subgroup."
            )
    if 0 < len(plain) < len(jobs) and question.baseline is None:
        free = [name for name in plain if name not in question.candidates]
        if free and not any(jobs[name].role == "alone" for name in free):
            question = replace(question, baseline=free[0])
    verdicts = _judge({name: {0: job} for name, job in jobs.items()}, question)
    first = next(iter(jobs.values()))
    is_dealt_anew = _has_drawn_sites(first) and first.recipe.partition.kind != "iid"
    return with_privacy_cost(verdicts, jobs, is_dealt_anew and first.recipe.data.path is not None)


def _judge(jobs: Jobs, question: Question, partition: str | None = None) -> SiteVerdicts:
    firsts = {name: next(iter(runs.values())) for name, runs in jobs.items()}
    alone = [
        name
        for name, job in firsts.items()
        if job.role == "alone" and name not in question.candidates and len(jobs) > 1
    ]
    baseline = question.baseline or next(iter(alone), START)
    candidates = list(question.candidates) or [name for name in jobs if name != baseline]
    _require_known(baseline, [START, GUESS, *jobs])
    for name in candidates:
        _require_known(name, list(jobs))
    if not candidates or baseline in candidates:
        raise InputError(f"{baseline} is the baseline, and cannot be compared with itself.")

    job = firsts[candidates[0]]
    replies = job.replies("after").values()
    offered = job.scores.in_order(name for reply in replies for name in names_in(reply["scores"]))
    if not offered:
        raise InputError(f"{candidates[0]} has no test scores. Give its sites test rows.")
    if question.score not in (None, *offered):
        raise InputError(
            f"There is no score {question.score!r}. {suggestion(str(question.score), offered)}"
        )
    score = job.scores[question.score or offered[0]]
    for name in (baseline, *candidates):
        theirs = firsts[name].scores.listed if name in jobs else ()
        if any(one.name == score.name and not one.is_like(score) for one in theirs):
            raise InputError(f"{candidates[0]} and {name} define {score} in different ways.")
    can_guess = (guess := guess_for(score)) and job.sites_with("before", guess)
    if baseline == GUESS and not can_guess:
        raise InputError(f"The sites of {candidates[0]} gave no {score} of their commonest label.")
    if baseline == START != question.baseline and can_guess and job.outcome.against_commonest:
        baseline = GUESS
    is_redrawn = max(map(len, jobs.values())) > 1 and _has_drawn_sites(job)
    return judge_sites(jobs, score, baseline, candidates, is_redrawn, partition)


def _require_known(name: str, known: Sequence[str]) -> None:
    if name not in known:
        raise InputError(f"There is no job or method {name!r} here. {suggestion(name, known)}")


def _has_drawn_sites(job: ScoredJob) -> bool:
    """Whether the seed decides what a site holds, and not a column, a file or a home language."""
    is_numbered = all(re.fullmatch(r"site-\d+", site) for site in job.summary["sites"])
    return is_numbered and job.recipe.partition.kind not in ("column", "language")


def _sites_of(job: ScoredJob, is_mixed: bool) -> object:
    """Equal for two jobs whose sites of one name are the same site, asked the same thing."""
    recipe = job.recipe
    task = recipe.task.kind, recipe.task.label_columns, sorted(recipe.task.label_set)
    if recipe.data.path is None:  # a real federation
        return task, recipe.data.name
    if is_mixed:  # the same rows, though they are split in other ways
        return task, recipe.data.path, recipe.data.test_path, recipe.data.columns, recipe.partition
    if recipe.privacy:  # its outputs hold no hash of the rows
        return task, recipe.data, recipe.partition, recipe.simulation.split_key
    return task, job.output.read_partition()["fingerprint"]
