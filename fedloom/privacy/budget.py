"""Divides a job's epsilon among all that a site will release in it. Needs no row to do so."""

import math
from dataclasses import dataclass

from fedloom.privacy.accounting import Release, calibrate, gaussian_noise, round_up
from fedloom.privacy.terms import Terms
from fedloom.recipe import SiteRecipe

TRAINING, SIZE, CHECK, SCORE = "training", "size", "check", "score"

DEFAULT_SAMPLE_RATE = 0.02
# What a unit adds to the count in a noisy mean, beside values in [-1, 1]. An error in the count
# matters less than one in the values, so it gets less of the vector's norm.
COUNT_WEIGHT = 0.5


@dataclass(frozen=True)
class Budget:
    releases: dict[str, Release]  # by purpose, with the steps of the whole job
    batch_size: float  # the public number that a step's noisy sum is divided by


def plan_budget(recipe: SiteRecipe, terms: Terms) -> Budget:
    """Statistics get their fixed parts, and training gets all that they leave."""
    privacy, train = recipe.privacy, recipe.train
    assert privacy is not None
    # Gaussian releases add up in 1 / noise^2, so that is the currency of the parts.
    available = privacy.statistics_share / gaussian_noise(privacy.epsilon, privacy.delta) ** 2
    statistics = {
        purpose: Release(round_up(math.sqrt(count / (part * available))), 1.0, count)
        for purpose, (part, count) in _statistics(recipe, terms).items()
        if count
    }

    size = terms.declared_size
    rate = privacy.sample_rate or (min(train.batch_size / size, 1.0) if size else None)
    rate = rate or DEFAULT_SAMPLE_RATE
    steps = recipe.method.rounds * train.steps
    noise = calibrate(privacy.epsilon, privacy.delta, rate, steps, statistics.values())
    training = {TRAINING: Release(noise, rate, steps)}
    return Budget(training | statistics, rate * size if size else train.batch_size)


def mean_bound(values: int) -> float:
    """The greatest norm of a unit's vector in a noisy mean of `values` values."""
    return math.sqrt(COUNT_WEIGHT**2 + values)


def _statistics(recipe: SiteRecipe, terms: Terms) -> dict[str, tuple[float, int]]:
    """Each statistic's part of `privacy.statistics_share`, and how often it is released."""
    validates = terms.shares_for(recipe)[0] > 0 and "validation" not in terms.public_splits
    checks = (recipe.method.rounds - 1) // recipe.method.check_every + 1  # with the closing one
    return {
        SIZE: (0.05, 0 if terms.declared_size else 1),
        CHECK: (0.45, checks if validates else 0),
        SCORE: (0.5, 0 if "test" in terms.public_splits else 2),  # before and after
    }
