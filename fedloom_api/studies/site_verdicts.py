"""Is each site, and each subgroup, better off than with a baseline? And may a model be released?"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fedloom.report.wording import listed
from fedloom.scores import Score
from fedloom.scores.job import guess_for
from fedloom_api.studies.site_scores import EVERYONE, ScoredJob, Subject
from server_app.outputs.estimates import Estimate, Standing, gain, over_replicates, standing

START = "start"  # the name of the starting model among the predictors
GUESS = "commonest"  # and of always giving a site's commonest training label

_FLOORS = {START: "starting model", GUESS: "commonest label"}  # their roles
_ROLES = (*_FLOORS.values(), "untrained", "alone", "federated", "personalised", "pooled")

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
    predictors = {START: (first, "before", score)}
    if guess := guess_for(score):
        predictors[GUESS] = first, "before", guess
    predictors |= {name: (runs, "after", score) for name, runs in jobs.items()}
    sides = [predictors[name] for name in (baseline, *candidates)]

    def collect(runs: Mapping[int, ScoredJob], moment: str, score: Score) -> _ByReplicate:
        found: _ByReplicate = defaultdict(dict)
        for replicate, job in runs.items():
            # Only these are pooled, or a site that one side lacks would pass for a gain or a loss.
            scored = [own[replicate].sites_with(m, s) for own, m, s in sides if replicate in own]
            on_all_sides = set.intersection(*scored) if scored else set()
            for subject, estimate in job.estimates(moment, score, on_all_sides).items():
                if sites_are_redrawn and subject.site is not None:
                    subject = subject._replace(replicate=replicate)
                found[subject][replicate] = estimate
        return found

    table = {name: collect(*predictor) for name, predictor in predictors.items()}
    if guess and baseline != GUESS and not any(any(r.values()) for r in table[GUESS].values()):
        del table[GUESS]
    roles = {name: _any(jobs[name]).role if name in jobs else _FLOORS[name] for name in table}
    subjects = dict.fromkeys(s for name in (baseline, *candidates) for s in table[name])
    if baseline == GUESS:  # sites do not score it by language
        subjects = {s: None for s in subjects if not (s.subgroup or "").startswith("lang ")}
    findings = {
        subject: Finding(
            subject,
            {name: _mean(table[name][subject].values()) for name in table},
            {
                name: _gain(table[name][subject], table[baseline][subject], score.sign)
                for name in candidates
            },
        )
        for subject in subjects
    }
    overall = findings.pop(EVERYONE)
    compared = [name for name in (baseline, *candidates) if name in jobs]
    runs = [job for name in compared for job in jobs[name].values()]
    return SiteVerdicts(
        score=score,
        baseline=baseline,
        roles=dict(sorted(roles.items(), key=lambda item: _ROLES.index(item[1]))),
        candidates=list(candidates),
        findings=list(findings.values()),
        subgroup_column=_any(jobs[candidates[0]]).recipe.eval.subgroup,
        withholding=sorted({site for job in runs for site in job.sites_withholding_subgroups()}),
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


def _mean(estimates: Iterable[Estimate | None]) -> Estimate | None:
    known = [estimate for estimate in estimates if estimate]
    return over_replicates(known) if known else None


def _gain(
    new: Mapping[int, Estimate | None], old: Mapping[int, Estimate | None], sign: int
) -> Estimate | None:
    return _mean(gain(mine, base, sign) for r, mine in new.items() if mine and (base := old.get(r)))
