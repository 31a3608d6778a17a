"""What a job would spend and what would leave each site, without training or loading a model."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from client_app.store.ledger import Event, read_ledgers
from fedloom.privacy.accounting import epsilon_of
from fedloom.privacy.budget import (
    CHECK,
    PROFILE,
    SCORE,
    SIZE,
    TRAINING,
    VOTE,
    Budget,
    mean_bound,
    plan_budget,
)
from fedloom.privacy.disclosure import disclosed, withheld
from fedloom.privacy.terms import Terms, simulated_terms
from fedloom.privacy.votes import hearing
from fedloom.recipe import Recipe, Role
from fedloom.recipe.loading import BUILT_IN_DATA
from fedloom.report.wording import counted
from fedloom.scores.job import scores_of
from fedloom.storage.site_folder import SiteFolder
from fedloom_api.arguments import Overrides, RecipeSource, read_recipe
from fedloom_api.checks.forecast import forecast

if TYPE_CHECKING:
    from tasks.data.splitting.federated import FederatedData


def dry_run(recipe: RecipeSource, overrides: Overrides = None, *, real_sites: bool = False) -> str:
    _, settings = read_recipe(recipe, None, overrides)
    return dry_run_submission(settings) if real_sites else dry_run_simulation(settings)


def dry_run_simulation(recipe: Recipe) -> str:
    dealt = _dealt(recipe)
    terms = dealt.terms if dealt else simulated_terms(recipe)
    unit = _unit(recipe, terms.unit)
    if not (dealt or terms.unit):
        unit = f"{_unit(recipe, 'group')} if the rows have that column, else {unit}"
    return "\n".join(
        [
            *_plan(recipe, terms, unit),
            *forecast(recipe, terms, dealt.unit_counts("test") if dealt else None),
            *(_votes_in_simulation(recipe, dealt) if dealt else ()),
            "",
            *_simulated_sites(recipe, terms),
            "",
            *_leaving(recipe, terms),
        ]
    )


def dry_run_submission(recipe: Recipe) -> str:
    note = (
        "This assumes a site that declares no size and no public split; one that does needs less "
        "noise, and sends a public split's exact scores, `splits` and `languages`. Each site holds "
        "its own ledger and cap, and refuses the job at its first request if it would pass it."
    )
    unit = "all rows with one value in the site's own unit column, else in its group column"
    unit += ", else one row"
    if recipe.privacy and recipe.privacy.unit:
        unit = _unit(recipe, recipe.privacy.unit)
    return "\n".join(
        [
            *_plan(recipe, Terms(), unit),
            *forecast(recipe, Terms(), None),
            *_votes_at_real_sites(recipe),
            "",
            note,
            "",
            *_leaving(recipe, Terms()),
        ]
    )


def _dealt(recipe: Recipe) -> "FederatedData | None":
    """The rows are only counted. A plan can be had without them, unless it has a vote."""
    path = recipe.data.path or ""
    is_here = path.startswith(BUILT_IN_DATA) or (Path(path).is_absolute() and Path(path).exists())
    if not (recipe.method.traits.votes or (recipe.privacy and is_here)):
        return None
    from server_app.federation.simulated_sites import partition_rows  # it imports torch

    return partition_rows(recipe)


def _unit(recipe: Recipe, column: str | None) -> str:
    return f"all rows of one {recipe.data.columns.get(column, column)}" if column else "one row"


def _plan(recipe: Recipe, terms: Terms, unit: str) -> Iterator[str]:
    yield f"Dry run of {recipe.method.name} on {recipe.task.model}. Nothing is charged.\n"
    privacy, rounds = recipe.privacy, recipe.method.rounds
    if privacy is None:
        yield "The recipe has no [privacy] table: no noise is added, and there is no epsilon."
        steps = recipe.method.fits * recipe.train.steps
        yield f"Each site takes up to {steps:,} steps in {rounds} rounds."
        return
    roles = _roles(recipe)
    budgets = {role: plan_budget(recipe, terms, role) for role in roles}
    epsilon = max(epsilon_of(one.releases.values(), privacy.delta) for one in budgets.values())
    yield f"Each site spends at most epsilon {epsilon:.3f} at delta {privacy.delta:g}."
    yield f"Unit: {unit}, added or removed."
    for role, budget in budgets.items():
        yield f"\nA {role} site:" if len(roles) > 1 else ""
        yield "  Release     Steps  Sample rate  Noise multiplier  Deviation of the noise"
        for purpose, (noise, rate, steps) in budget.releases.items():
            effect = _effect(recipe, budget, purpose)
            yield f"  {purpose:<10}{steps:>7,}{rate:>13.4g}{noise:>18g}  {effect}"


def _roles(recipe: Recipe) -> list[Role]:
    return ["strong", "weak"] if recipe.method.traits.votes else ["strong"]


def _votes_in_simulation(recipe: Recipe, dealt: "FederatedData") -> Iterator[str]:
    if not recipe.method.traits.votes:
        return
    from server_app.federation.simulated_sites import weak_sites

    sites, terms, units = dealt.sites, dealt.terms, dealt.unit_counts("train")
    weak = weak_sites(recipe, list(sites))
    roles: dict[str, Role] = {site: "weak" if site in weak else "strong" for site in sites}
    voters = {site: role for site, role in roles.items() if recipe.synthesis.votes_as(role)}
    rows = sum(dealt.usable[row] for site in voters for row in sites[site]["train"])
    if recipe.privacy:  # the rows of a unit share one vote
        rows = sum(units[site] for site in voters)
    noun = "units" if recipe.privacy and dealt.unit else "rows"
    heard = hearing(recipe, terms, list(voters.values()), rows)
    yield (
        f"\n{len(sites) - len(weak)} of {len(sites)} sites train, and {len(voters)} vote with "
        f"{rows:,} {noun}: {heard.votes:.3g} votes a candidate, under noise of deviation "
        f"{heard.noise:.3g}."
    )
    if heard.warning:
        yield f"Warning: {heard.warning}"


def _votes_at_real_sites(recipe: Recipe) -> Iterator[str]:
    if not (recipe.method.traits.votes and recipe.privacy):
        return
    yield "\nNoise will drown the votes unless the weak sites together hold at least:"
    for sites in (1, 4, 16, 64):
        per_unit = hearing(recipe, Terms(), ["weak"] * sites, units=1)
        units = math.ceil(per_unit.noise / per_unit.votes)
        yield f"  {units:>9,} units, at {counted(sites, 'site')}"


def _effect(recipe: Recipe, budget: Budget, purpose: str) -> str:
    assert recipe.privacy is not None
    noise = budget.releases[purpose].noise_multiplier
    scores = sum(one.squared_norm for one in scores_of(recipe).listed) if purpose == SCORE else 1
    on_loss = noise * mean_bound(scores) * recipe.privacy.max_loss / 2
    effects = {
        TRAINING: f"{noise * recipe.privacy.clip_norm:.3g} on a sum of clipped gradients",
        PROFILE: f"{noise:.3g} units in each code's count",
        VOTE: f"{noise * math.sqrt(recipe.synthesis.neighbours):.3g} votes for each candidate",
        SIZE: f"{noise:.3g} units",
        CHECK: f"about {on_loss:.3g} / validation units, on the loss",
        SCORE: f"about {on_loss:.3g} / test units, on the loss",
    }
    return effects.get(purpose, "")


def _simulated_sites(recipe: Recipe, terms: Terms) -> Iterator[str]:
    ledgers: dict[str, list[Event]] = {}
    if recipe.simulation.site_root:
        for path in sorted(Path(recipe.simulation.site_root).glob("*/")):
            if (store := SiteFolder(path).store).is_file():
                ledgers[path.name] = read_ledgers(store).get(recipe.data.name, [])
    delta, cap = terms.delta_for(recipe), terms.cap
    plans = [plan_budget(recipe, terms, role) for role in _roles(recipe) if recipe.privacy]
    ledgers = ledgers or {"every site": []}
    width = max(map(len, ledgers))
    yield f"Epsilon at delta {delta:g}, {f'with a cap of {cap:g}' if cap else 'with no cap'}:"
    for site, events in ledgers.items():
        earlier = [event.release for event in events]
        before = epsilon_of(earlier, delta)
        afters = [epsilon_of([*earlier, *plan.releases.values()], delta) for plan in plans]
        after = max(afters, default=math.inf)  # whichever role the site has
        verdict = ", so the site would refuse it" if cap and after > cap else ""
        yield f"  {site:<{width}}  {_shown(before)} so far, {_shown(after)} after this job{verdict}"


def _leaving(recipe: Recipe, terms: Terms) -> Iterator[str]:
    for title, values in (
        ("Leaves each site", disclosed(recipe, terms)),
        ("Withheld", withheld(recipe, terms)),
    ):
        if values:
            yield f"{title}:"
            yield from (f"  {name:<16} {meaning}" for name, meaning in values.items())
    yield "The coordinator also sees when a reply arrives, and whether one does."


def _shown(epsilon: float) -> str:
    return f"{epsilon:.3f}" if math.isfinite(epsilon) else "unbounded"
