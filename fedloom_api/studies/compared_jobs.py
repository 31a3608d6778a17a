"""Finds the jobs that a verdict compares: a study's cells, or output folders of the same sites."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path

from fedloom.errors import InputError, JobError, suggestion
from fedloom.recipe.loading import differences
from fedloom.report.wording import listed
from fedloom.scores import Score
from fedloom.scores.job import guess_for, names_in
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.site_scores import ScoredJob
from fedloom_api.studies.site_verdicts import GUESS, START, Jobs, SiteVerdicts, judge_sites
from server_app.outputs.estimates import Estimate, standing
from server_app.outputs.folder import OutputFolder

_NO_PART_IN_A_SCORE = ("privacy", "simulation", "versions")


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
        is_mixed = _is_mixed(one, job)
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
    runs = {name: {0: job} for name, job in jobs.items()}
    return _with_privacy_cost(_judge(runs, question), jobs)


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


def _is_mixed(one: ScoredJob, other: ScoredJob) -> bool:
    return (one.recipe.privacy is None) != (other.recipe.privacy is None)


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


def _with_privacy_cost(verdicts: SiteVerdicts, jobs: Mapping[str, ScoredJob]) -> SiteVerdicts:
    """Where a private job is compared with one that is not."""
    base = jobs.get(verdicts.baseline)
    others = [name for name in verdicts.candidates if base and _is_mixed(jobs[name], base)]
    if not (base and others):
        return verdicts
    notes = [note for name in others for note in _cost(verdicts, jobs, name)]
    notes.append(
        "A private job splits the rows in its own way and counts each unit once, so the intervals "
        "allow for other test rows as well as for the noise."
    )
    findings = verdicts.sites if verdicts.withholding else verdicts.findings
    if _has_drawn_sites(base) and base.recipe.partition.kind != "iid" and base.recipe.data.path:
        findings = [finding for finding in findings if finding.subject.site is None]
        notes.append("It also deals other rows to each site, so single sites are not compared.")
    return replace(verdicts, findings=findings, notes=[*notes, *verdicts.notes])


def _cost(verdicts: SiteVerdicts, jobs: Mapping[str, ScoredJob], name: str) -> Iterator[str]:
    recipes = jobs[name].recipe, jobs[verdicts.baseline].recipe
    privacy = recipes[0].privacy or recipes[1].privacy
    assert privacy is not None
    subject = f"Privacy at epsilon {privacy.epsilon:g} ({name} against {verdicts.baseline})"
    sign = 1 if recipes[0].privacy else -1
    yield f"{subject} {_in_words(verdicts.overall.gains[name], sign, verdicts.score)}."
    scores = jobs[name if recipes[0].privacy else verdicts.baseline].scores
    if (score := scores[verdicts.score.name]).ceiling != 1:
        bound = "privacy.max_loss" if score == scores.loss else "its bound"
        yield f"A noised {score} counts no row above {bound}, which is {score.ceiling:g}."
    keys = [key for key in differences(*recipes) if not key.startswith(_NO_PART_IN_A_SCORE)]
    if keys:
        yield f"That is not privacy alone: the two also differ in {listed(keys)}."


def _in_words(gained: Estimate | None, sign: int, score: Score) -> str:
    if gained is None or gained.interval is None:
        return "has a cost that is not measurable: one of the two has too few test units"
    least, most = sorted(-sign * end for end in gained.interval)
    if standing(gained) == "unclear":
        return (
            f"has no measurable cost in {score}: it may have cost up to {score.amount(most)}, or "
            f"gained up to {score.amount(least)} (95% interval)"
        )
    low, high = (score.amount(end) for end in sorted(map(abs, (least, most))))
    verb = "cost" if least > 0 else "gained"
    return f"{verb} {score.amount(gained.value)} of {score} (95% interval: {low} to {high})"
