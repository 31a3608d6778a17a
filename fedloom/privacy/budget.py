"""Divides a job's epsilon among all that a site will release in it. Needs no row to do so."""

import math
from dataclasses import dataclass

from fedloom.privacy.accounting import Release, calibrate, gaussian_noise, round_up
from fedloom.privacy.terms import Terms
from fedloom.recipe import Role, SiteRecipe

TRAINING, SIZE, CHECK, SCORE = "training", "size", "check", "score"
PROFILE, VOTE = "profile", "vote"

DEFAULT_SAMPLE_RATE = 0.02
# What a unit adds to the count in a noisy mean, beside values in [-1, 1]. An error in the count
# matters less than one in the values, so it gets less of the vector's norm.
COUNT_WEIGHT = 0.5


@dataclass(frozen=True)
class Budget:
    releases: dict[str, Release]  # by purpose, with the steps of the whole job
    batch_size: float  # the public number that a step's noisy sum is divided by

    @property
    def main(self) -> Release:
        """The site's contribution: its training or, if it is weak, its vote."""
        return next(iter(self.releases.values()))


def plan_budget(
    recipe: SiteRecipe, terms: Terms, role: Role = "strong", turns: int | None = None
) -> Budget:
    """Statistics get their fixed parts, and the site's contribution gets all that they leave.

    `turns` is the number of rounds that the site takes part in, if not all.
    """
    privacy, train = recipe.privacy, recipe.train
    assert privacy is not None
    method, turns = recipe.method, turns or recipe.method.rounds
    statistics = plan_statistics(recipe, terms, role, turns)
    size = terms.declared_size
    rate = privacy.sample_rate or (min(train.batch_size / size, 1.0) if size else None)
    rate = rate or DEFAULT_SAMPLE_RATE
    purpose, steps = TRAINING, min(method.fits, turns * method.traits.fits) * train.steps
    if role == "weak":
        purpose, rate, steps = VOTE, 1.0, 1
    noise = calibrate(privacy.epsilon, privacy.delta, rate, steps, statistics.values())
    main = {purpose: Release(noise, rate, steps)}
    return Budget(main | statistics, rate * size if size else train.batch_size)


def plan_statistics(
    recipe: SiteRecipe, terms: Terms, role: Role = "strong", turns: int | None = None
) -> dict[str, Release]:
    """The budget without the site's contribution, whose noise takes far longer to find."""
    assert recipe.privacy is not None
    # Gaussian releases add up in 1 / noise^2, so that is the currency of the parts.
    available = gaussian_noise(recipe.privacy.epsilon, recipe.privacy.delta) ** -2
    parts = _statistics(recipe, terms, role, turns or recipe.method.rounds)
    return {
        purpose: Release(round_up(math.sqrt(count / (part * available))), 1.0, count)
        for purpose, (part, count) in parts.items()
        if count
    }


def mean_bound(values: int) -> float:
    """The greatest norm of a unit's vector in a noisy mean of `values` values."""
    return math.sqrt(COUNT_WEIGHT**2 + values)


def _statistics(
    recipe: SiteRecipe, terms: Terms, role: Role, turns: int
) -> dict[str, tuple[float, int]]:
    """Each statistic's part of the whole budget, and how often it is released."""
    assert recipe.privacy is not None
    method, share = recipe.method, recipe.privacy.statistics_share
    size = (0.05 * share, 0 if terms.declared_size or role == "weak" else 1)
    score = (0.5 * share, 0 if "test" in terms.public_splits else 2)  # before and after
    if method.traits.votes:
        synthesis = recipe.synthesis
        return {
            PROFILE: (synthesis.profile_share, 1),
            SIZE: size,
            VOTE: (synthesis.vote_share, int(role == "strong" and synthesis.strong_sites_vote)),
            SCORE: score if synthesis.site_scores else (0, 0),
        }
    validates = terms.shares_for(recipe)[0] > 0 and "validation" not in terms.public_splits
    closing = method.levels if method.traits.grows_levels else 1
    opening = method.traits.staged and method.check_every > 1  # before a site goes on alone
    checks = min((method.rounds - 1) // method.check_every, turns) + closing + opening
    return {SIZE: size, CHECK: (0.45 * share, checks if validates else 0), SCORE: score}
