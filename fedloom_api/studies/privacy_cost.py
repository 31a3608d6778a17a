"""What privacy cost: a verdict between a private job and one without privacy."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fedloom.recipe.loading import differences
from fedloom.report.wording import listed
from fedloom.scores import Score
from fedloom_api.studies.site_scores import ScoredJob
from fedloom_api.studies.site_verdicts import SiteVerdicts
from server_app.outputs.estimates import Estimate, standing

_NO_PART_IN_A_SCORE = ("privacy", "simulation", "versions")


def with_privacy_cost(
    verdicts: SiteVerdicts, jobs: Mapping[str, ScoredJob], is_dealt_anew: bool
) -> SiteVerdicts:
    """If `is_dealt_anew`, a site holds other rows in a private job than its namesake without."""
    if (base := jobs.get(verdicts.baseline)) is None:
        return verdicts
    others = [
        name
        for name in verdicts.candidates
        if (jobs[name].recipe.privacy is None) != (base.recipe.privacy is None)
    ]
    if not others:
        return verdicts
    notes = [note for name in others for note in _cost(verdicts, jobs, name)]
    notes.append(
        "A private job splits the rows in its own way and counts each unit once, so the intervals "
        "allow for other test rows as well as for the noise."
    )
    findings = verdicts.sites if verdicts.withholding else verdicts.findings
    if is_dealt_anew:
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
