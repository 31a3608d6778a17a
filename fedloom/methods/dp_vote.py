"""Private synthetic text. Its settings are the [synthesis] table."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedloom.methods.base import Plan, Statistic, built_in
from fedloom.privacy.budget import plan_budget
from fedloom.recipe.sites import Role
from fedloom.report.wording import counted
from fedloom.scores import ACCURACY

if TYPE_CHECKING:
    from fedloom.privacy.terms import Terms
    from fedloom.recipe import SiteRecipe

PROFILE, VOTE = "profile", "vote"


def _plan(recipe: "SiteRecipe", role: Role) -> Plan:
    settings, votes = recipe.synthesis, recipe.synthesis.votes_as(role)
    profile = Statistic(
        meaning="units with each code",
        share=settings.profile_share,
        share_key="synthesis.profile_share",
    )
    vote = Statistic(
        meaning="votes for each candidate",
        share=settings.vote_share if role == "strong" else None,
        bound=math.sqrt(settings.neighbours),
        share_key="synthesis.vote_share",
    )
    return Plan(
        fits_per_round=int(role == "strong"),
        validates=False,
        scorings=2 * settings.site_scores,
        statistics={PROFILE: profile, VOTE: vote} if votes else {PROFILE: profile},
        models=[settings.embedder] * votes,
    )


@dataclass(frozen=True)
class VoteSignal:
    """Whether votes will stand out from their noise, from public numbers alone."""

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


def vote_signal(
    recipe: "SiteRecipe", terms: "Terms", voters: list[Role], units: float
) -> VoteSignal:
    """`units` is the number of training units at all voting sites together."""
    votes, variance = recipe.synthesis.neighbours, 0.0
    for role in set(voters) if recipe.privacy else ():
        noise = plan_budget(recipe, terms, role).releases[VOTE].noise_multiplier
        variance += voters.count(role) * votes * noise**2
    return VoteSignal(len(voters), units * votes / recipe.synthesis.pool, math.sqrt(variance))


def _forecast(
    recipe: "SiteRecipe", terms: "Terms", sites: Sequence[tuple[Role, int]] | None
) -> Iterator[str]:
    if sites:
        voters = [(role, units) for role, units in sites if recipe.synthesis.votes_as(role)]
        units, strong = sum(n for _, n in voters), sum(role == "strong" for role, _ in sites)
        signal = vote_signal(recipe, terms, [role for role, _ in voters], units)
        yield (
            f"\n{strong} of {len(sites)} sites train, and {len(voters)} vote with {units:,} "
            f"{'units' if recipe.privacy and terms.unit else 'rows'}: {signal.votes:.3g} votes a "
            f"candidate, under noise of deviation {signal.noise:.3g}."
        )
        if signal.warning:
            yield f"Warning: {signal.warning}"
    elif recipe.privacy:
        yield "\nNoise will drown the votes unless the weak sites together hold at least:"
        for count in (1, 4, 16, 64):
            per_unit = vote_signal(recipe, terms, ["weak"] * count, units=1)
            units = math.ceil(per_unit.noise / per_unit.votes)
            yield f"  {units:>9,} units, at {counted(count, 'site')}"


METHODS = {
    "dp-vote": built_in(
        "dp_vote:run",
        "dp_vote:ACTIONS",
        plan=_plan,
        discloses={"role": "whether the site is strong or weak"},
        scores=[ACCURACY],  # of a classifier that has learnt from the synthetic text
        staged=True,
        needs="codes",
        needs_global_adapter=True,
        site_roles=["strong", "weak"],
        site_extras=["votes"],
        coordinator_extras=["synthetic-text"],
        forecast=_forecast,
    )
}
