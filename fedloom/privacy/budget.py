"""Divides a job's epsilon among all that a site will release in it. Needs no row to do so."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedloom.privacy.accounting import Release, calibrate, gaussian_noise, round_up

if TYPE_CHECKING:
    from fedloom.privacy.terms import Terms
    from fedloom.recipe import Role, SiteRecipe

# The purposes that any method may have. Those of its own statistics are in its declaration.
TRAINING, SIZE, CHECK, SCORE = "training", "size", "check", "score"

DEFAULT_SAMPLE_RATE = 0.02
# What a unit adds to the count in a noisy mean, beside values in [-1, 1]. An error in the count
# matters less than one in the values, so it gets less of the vector's norm.
COUNT_WEIGHT = 0.5
_MOST_FOR_STATISTICS = 0.95


@dataclass(frozen=True)
class Budget:
    releases: dict[str, Release]  # by purpose, with the steps of the whole job
    batch_size: float  # the public number that a step's noisy sum is divided by

    @property
    def main(self) -> Release:
        """The site's contribution: its training, or the statistic that takes its place.

        A site that is only scored, on public rows, releases nothing with noise.
        """
        return next(iter(self.releases.values()), Release(0.0, 0.0, 0))


def plan_budget(
    recipe: "SiteRecipe", terms: "Terms", role: "Role" = "strong", turns: int | None = None
) -> Budget:
    """Statistics get their fixed parts, and the site's contribution gets all that they leave.

    `turns` is the number of rounds that the site takes part in, if not all.
    """
    privacy, train, plan = recipe.privacy, recipe.train, recipe.plan(role)
    assert privacy is not None
    statistics = plan_statistics(recipe, terms, role, turns)
    size = terms.declared_size
    by_passes = train.passes_a_round and train.passes_a_round / train.steps
    by_size = size and train.batch_size / size
    rate = min(privacy.sample_rate or by_passes or by_size or DEFAULT_SAMPLE_RATE, 1.0)
    rounds = min(turns or recipe.method.rounds, recipe.method.rounds)
    if plan.trains:
        rest = {TRAINING: plan.fits(rounds) * train.steps}
    else:
        rate, rest = 1.0, {name: s.times for name, s in plan.statistics.items() if not s.share}
    main = {}
    if steps := sum(rest.values()):
        noise = calibrate(privacy.epsilon, privacy.delta, rate, steps, statistics.values())
        main = {purpose: Release(noise, rate, count) for purpose, count in rest.items()}
    return Budget(main | statistics, rate * size if size else train.batch_size)


def plan_statistics(
    recipe: "SiteRecipe", terms: "Terms", role: "Role" = "strong", turns: int | None = None
) -> dict[str, Release]:
    """The budget without the site's contribution, whose noise takes far longer to find."""
    assert recipe.privacy is not None
    method, plan, share = recipe.method, recipe.plan(role), recipe.privacy.statistics_share
    validates = terms.shares_for(recipe)[0] > 0 and "validation" not in terms.public_splits
    due = min((method.rounds - 1) // method.check_every, turns or method.rounds)
    of_scores = _MOST_FOR_STATISTICS if method.traits.only_scores else 0.5 * share
    # Each one's part of the whole budget, and how often it is released.
    parts = {
        **{name: (one.share, one.times) for name, one in plan.statistics.items()},
        SIZE: (0.05 * share, int(plan.trains and not terms.declared_size)),
        CHECK: (0.45 * share, (due + 1 + plan.extra_checks) * (validates and plan.validates)),
        SCORE: (of_scores, plan.scorings * ("test" not in terms.public_splits)),
    }
    # Gaussian releases add up in 1 / noise^2, so that is the currency of the parts.
    available = gaussian_noise(recipe.privacy.epsilon, recipe.privacy.delta) ** -2
    return {
        purpose: Release(round_up(math.sqrt(count / (part * available))), 1.0, count)
        for purpose, (part, count) in parts.items()
        if count and part
    }


def check_statistics(recipe: "SiteRecipe", role: "Role") -> None:
    """Raises ValueError if the method's own statistics do not fit in the budget."""
    plan, subject = recipe.plan(role), f"{recipe.method.name} declares"
    if not (plan.trains or plan.statistics or recipe.method.traits.only_scores):
        raise ValueError(f"{subject} neither training nor a statistic for a {role} site.")
    shares = []
    for name, one in plan.statistics.items():
        if name in (TRAINING, SIZE, CHECK, SCORE):
            raise ValueError(f"{subject} the statistic {name!r}, a name that the budget uses.")
        if one.share:
            shares.append((one.share_key or f"the share of {name}", one.share))
        elif plan.trains:
            raise ValueError(
                f"{subject} no share for {name!r}, but training takes the rest. A method that "
                "trains nothing says so with Plan(fits_per_round=0)."
            )
    if recipe.privacy and shares:
        shares.append(("privacy.statistics_share", recipe.privacy.statistics_share))
        if sum(share for _, share in shares) > _MOST_FOR_STATISTICS:
            raise ValueError(
                f"{' and '.join(dict(shares))} leave too little of the budget for training. Lower "
                f"them to {_MOST_FOR_STATISTICS} together."
            )


def mean_bound(values: int) -> float:
    """The greatest norm of a unit's vector in a noisy mean of `values` values."""
    return math.sqrt(COUNT_WEIGHT**2 + values)
