"""Is each site, and each subgroup, better off than with a baseline? And may a model be released?"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedloom.report.wording import listed
from fedloom.scores import Score
from fedloom.scores.job import guess_for
from fedloom_api.studies.site_scores import EVERYONE, ScoredJob, Subject
from server_app.outputs.estimates import (
    Estimate,
    Standing,
    gain,
    over_replicates,
    standing,
)

START = "start"  # the name of the starting model among the predictors
GUESS = "commonest"  # and of always giving a site's commonest training label

_ROLES = (
    "starting model",
    "commonest label",
    "untrained",
    "alone",
    "federated",
    "personalised",
    "pooled",
)

Jobs = Mapping[str, Mapping[int, ScoredJob]]  # by name and replicate
_ByReplicate = dict[Subject, dict[int, Estimate | None]]


@dataclass(frozen=True)
class Finding:
    subject: Subject
    scores: dict[str, Estimate | None]  # by predictor
    gains: dict[str, Estimate | None]  # over the baseline, by candidate; more is better

    def standing(self, candidate: str) -> Standing:
        return standing(self.gains[candidate])


@dataclass(frozen=True)
class SiteVerdicts:
    score: Score
    baseline: str
    roles: dict[str, str]  # of every predictor, in the order in which they are shown
    candidates: list[str]
    findings: list[Finding]
    subgroup_column: str | None
    withholding: list[str]  # sites with subgroups that are private or too small to be scored
    overall: Finding  # of all sites' test rows together
    notes: list[str]
    partition: str | None = None

    @property
    def sites(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.subject.subgroup is None]

    @property
    def subgroups(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.subject.subgroup is not None]

    def breaches(
        self, margin: float, strict: bool = False
    ) -> list[tuple[str, Subject, float | None]]:
        """Who loses more than `margin` under which candidate, or cannot be shown not to (None).

        With `strict`, the whole interval must be within the margin.
        """
        found = []
        for finding in self.findings or [self.overall]:
            for candidate, change in finding.gains.items():
                least = change.value if change else None
                if strict:
                    least = change.interval[0] if change and change.interval else None
                if least is None or least < -margin - 1e-12:  # a loss of just the margin passes
                    found.append((candidate, finding.subject, None if least is None else -least))
        return found


def tally(findings: Iterable[Finding], candidate: str) -> Counter[Standing]:
    return Counter(finding.standing(candidate) for finding in findings)


def judge_sites(
    jobs: Jobs,
    score: Score,
    baseline: str,
    candidates: Sequence[str],
    sites_are_redrawn: bool = False,
    partition: str | None = None,
) -> SiteVerdicts:
    """If `sites_are_redrawn`, a mean over replicates would hide a loser behind its namesakes."""

    first = jobs.get(baseline) or jobs[candidates[0]]
    sides = [(jobs[name], "after", score) for name in (baseline, *candidates) if name in jobs]
    guess = guess_for(score)
    if baseline not in jobs:
        sides.append((first, "before", guess if guess and baseline == GUESS else score))

    def on_all_sides(replicate: int) -> set[str]:
        """Only these are pooled, or a site that one side lacks would pass for a gain or a loss."""
        found = [runs[replicate].sites_with(m, s) for runs, m, s in sides if replicate in runs]
        return set.intersection(*found) if found else set()

    def collect(runs: Mapping[int, ScoredJob], moment: str, score: Score = score) -> _ByReplicate:
        found: _ByReplicate = defaultdict(dict)
        for replicate, job in runs.items():
            for subject, estimate in job.estimates(moment, score, on_all_sides(replicate)).items():
                is_own = sites_are_redrawn and subject.site is not None
                found[subject._replace(replicate=replicate if is_own else None)][replicate] = (
                    estimate
                )
        return found

    table, roles = {START: collect(first, "before")}, {START: "starting model"}
    guessed = collect(first, "before", guess) if guess else {}
    if baseline == GUESS or any(found for runs in guessed.values() for found in runs.values()):
        table[GUESS], roles[GUESS] = guessed, "commonest label"
    table |= {name: collect(runs, "after") for name, runs in jobs.items()}
    roles |= {name: _any(runs).role for name, runs in jobs.items()}
    subjects = dict.fromkeys(s for name in (baseline, *candidates) for s in table[name])
    if baseline == GUESS:  # sites do not score it by language
        subjects = {s: None for s in subjects if not (s.subgroup or "").startswith("lang ")}
    findings = {
        subject: Finding(
            subject,
            {name: _mean(list(table[name][subject].values())) for name in table},
            {
                name: _gain(table[name][subject], table[baseline][subject], score.sign)
                for name in candidates
            },
        )
        for subject in subjects
    }
    overall = findings.pop(EVERYONE)
    compared = [name for name in (baseline, *candidates) if name in jobs]
    withholding = {
        site
        for name in compared
        for job in jobs[name].values()
        for site in job.sites_withholding_subgroups()
    }
    return SiteVerdicts(
        score=score,
        baseline=baseline,
        roles=dict(sorted(roles.items(), key=lambda item: _ROLES.index(item[1]))),
        candidates=list(candidates),
        findings=list(findings.values()),
        subgroup_column=_any(jobs[candidates[0]]).recipe.eval.subgroup,
        withholding=sorted(withholding),
        overall=overall,
        notes=[note for name in compared for note in _notes(name, jobs[name])],
        partition=partition,
    )


def _notes(name: str, runs: Mapping[int, ScoredJob]) -> Iterator[str]:
    """What a table of gains would hide."""
    outcomes = [job.outcome for job in runs.values()]
    if idle := sum(outcome.has_learnt is False for outcome in outcomes):
        share = f"In {idle} of {len(runs)} runs, {name} was not shown to beat the commonest label."
        yield f"{name}: {outcomes[0].headline()}" if len(runs) == 1 else share
    unjudged: dict[str, dict[str, None]] = defaultdict(dict)
    for outcome in outcomes:
        for reason, sites in outcome.unjudged().items():
            unjudged[reason] |= dict.fromkeys(sites)
    yield from (f"{name}: at {listed(list(sites))}, {why}." for why, sites in unjudged.items())


def _any(runs: Mapping[int, ScoredJob]) -> ScoredJob:
    return next(iter(runs.values()))


def _mean(estimates: Sequence[Estimate | None]) -> Estimate | None:
    known = [estimate for estimate in estimates if estimate]
    return over_replicates(known) if known else None


def _gain(
    new: Mapping[int, Estimate | None], old: Mapping[int, Estimate | None], sign: int
) -> Estimate | None:
    pairs = [(new.get(replicate), old.get(replicate)) for replicate in new]
    return _mean([gain(mine, base, sign) for mine, base in pairs if mine and base])
