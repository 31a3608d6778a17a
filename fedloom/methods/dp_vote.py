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

PROFILE, WORDS, VOTE = "profile", "words", "vote"
_IN_GROUPS = "sums over the strong and the weak sites apart, which needs [privacy]"


def _plan(recipe: "SiteRecipe", role: Role) -> Plan:
    settings, votes = recipe.synthesis, recipe.synthesis.votes_as(role)
    profile = Statistic(
        meaning="units with each code",
        share=settings.profile_share,
        share_key="synthesis.profile_share",
        is_summed=True,
    )
    vote = Statistic(
        meaning="votes for each candidate",
        share=settings.vote_share * (1 - settings.word_share) if role == "strong" else None,
        bound=math.sqrt(settings.neighbours),
        share_key="synthesis.vote_share",
        is_summed=True,
    )
    statistics = {PROFILE: profile} | ({VOTE: vote} if votes else {})
    if votes and settings.word_share:
        statistics[WORDS] = Statistic(
            meaning="uses of each word, by code",
            share=settings.word_share * (settings.vote_share if role == "strong" else 1),
            share_key=f"synthesis.{'vote' if role == 'strong' else 'word'}_share",
            is_summed=True,
        )
    return Plan(
        fits_per_round=int(role == "strong"),
        validates=False,
        scorings=2 * settings.site_scores,
        statistics=statistics,
        models=[settings.embedder] * votes,
    )


def _chooses(recipe: "SiteRecipe") -> dict[str, float]:
    """Half of the budget, or less where that would leave the votes too little."""
    others = recipe.privacy.statistics_share if recipe.privacy else 0
    left = max(0.95 - recipe.synthesis.profile_share - others, 0)
    return {"synthesis.word_share": min(round(0.65 * left, 2), 0.5)}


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
    votes = recipe.synthesis.neighbours
    noise = math.sqrt(votes) * summed_noise(recipe, terms, voters, VOTE)
    return VoteSignal(len(voters), units * votes / recipe.synthesis.pool, noise)


def summed_noise(recipe: "SiteRecipe", terms: "Terms", sites: list[Role], statistic: str) -> float:
    """The noise multiplier of a sum over these sites."""
    if recipe.privacy is None or not sites:
        return 0.0
    budgets = {role: plan_budget(recipe, terms, role) for role in set(sites)}
    own = [budgets[role].releases[statistic].noise_multiplier for role in sites]
    if recipe.privacy.shared_noise:
        return max(own) * math.sqrt(len(sites) / max(len(sites) - terms.colluders, 1))
    return math.hypot(*own)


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
        chooses=_chooses,
        why_not_summed=lambda recipe: None if recipe.privacy else _IN_GROUPS,
        forecast=_forecast,
    )
}
