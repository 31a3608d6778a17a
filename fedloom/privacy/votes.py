"""Whether votes will be heard above their noise, from public numbers alone."""

import math
from dataclasses import dataclass

from fedloom.privacy.budget import VOTE, plan_budget
from fedloom.privacy.terms import Terms
from fedloom.recipe import Role, SiteRecipe


@dataclass(frozen=True)
class Hearing:
    voters: int
    votes: float  # of all sites for an average candidate
    noise: float  # the standard deviation of the noise in that sum

    @property
    def warning(self) -> str | None:
        if not self.voters:
            return "No site votes, so the result is a random part of the pool."
        if self.votes >= self.noise:
            return None
        return (
            f"Noise will drown the votes: a candidate gets {self.votes:.3g} on average, under "
            f"noise of deviation {self.noise:.3g}. Lower synthesis.pool, raise "
            "synthesis.neighbours or privacy.epsilon, or bring more rows to each voting site."
        )


def hearing(recipe: SiteRecipe, terms: Terms, voters: list[Role], units: float) -> Hearing:
    """`units` is the number of training units at all voting sites together."""
    settings = recipe.synthesis
    variance = 0.0
    for role in set(voters) if recipe.privacy else ():
        noise = plan_budget(recipe, terms, role).releases[VOTE].noise_multiplier
        variance += voters.count(role) * settings.neighbours * noise**2
    return Hearing(len(voters), units * settings.neighbours / settings.pool, math.sqrt(variance))
