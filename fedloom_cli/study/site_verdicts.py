"""Is each site, and each subgroup, better off than with a baseline? And may a model be released?"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fedloom_cli.study.estimates import Estimate, gain, over_replicates
from fedloom_cli.study.site_scores import ScoredJob, Subject
from fedloom_cli.study.tails import direction

START = "start"  # the name of the starting model among the predictors

Standing = Literal["better", "unclear", "worse", "no score"]
Jobs = Mapping[str, Mapping[int, ScoredJob]]  # by name and replicate
_ByReplicate = dict[Subject, dict[int, Estimate | None]]


@dataclass(frozen=True)
class Finding:
    subject: Subject
    scores: dict[str, Estimate | None]  # by predictor
    gains: dict[str, Estimate | None]  # over the baseline, by candidate; more is better

    def standing(self, candidate: str) -> Standing:
        if (found := self.gains[candidate]) is None:
            return "no score"
        low, high = found.interval or (0, 0)
        return "better" if low > 0 else "worse" if high < 0 else "unclear"


@dataclass(frozen=True)
class SiteVerdicts:
    score: str
    baseline: str
    roles: dict[str, str]  # of every predictor, in the order in which they are shown
    candidates: list[str]
    findings: list[Finding]
    subgroup_column: str | None
    withholding: list[str]  # sites whose subgroups are unknown, for privacy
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
        for finding in self.findings:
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
    score: str,
    baseline: str,
    candidates: Sequence[str],
    sites_are_redrawn: bool = False,
    partition: str | None = None,
) -> SiteVerdicts:
    """If `sites_are_redrawn`, a mean over replicates would hide a loser behind its namesakes."""

    def collect(runs: Mapping[int, ScoredJob], moment: str) -> _ByReplicate:
        found: _ByReplicate = defaultdict(dict)
        for replicate, job in runs.items():
            for subject, estimate in job.estimates(moment, score).items():
                is_own = sites_are_redrawn and subject.site is not None
                found[subject._replace(replicate=replicate if is_own else None)][replicate] = (
                    estimate
                )
        return found

    table = {START: collect(jobs.get(baseline) or jobs[candidates[0]], "before")}
    table |= {name: collect(runs, "after") for name, runs in jobs.items()}
    roles = {START: "starting model"} | {name: _any(runs).role for name, runs in jobs.items()}
    order = ["starting model", "untrained", "alone", "federated", "personalised", "pooled"]
    subjects = dict.fromkeys(s for name in (baseline, *candidates) for s in table[name])
    findings = [
        Finding(
            subject,
            {name: _mean(list(table[name][subject].values())) for name in table},
            {
                name: _gain(table[name][subject], table[baseline][subject], direction(score))
                for name in candidates
            },
        )
        for subject in subjects
    ]
    withholding = {
        site
        for name in {baseline, *candidates} - {START}
        for job in jobs[name].values()
        for site in job.sites_withholding_subgroups()
    }
    roles = dict(sorted(roles.items(), key=lambda item: order.index(item[1])))
    column = _any(jobs[candidates[0]]).recipe.eval.subgroup
    return SiteVerdicts(
        score, baseline, roles, list(candidates), findings, column, sorted(withholding), partition
    )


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
