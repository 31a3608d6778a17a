"""Which sites train in which round, under `federation.participation`."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe.catalog import METHODS
from fedloom.recipe.seeds import derive_seed

_FEWEST_TO_COMPARE = 3  # where the uploads must also show how many clusters there are


def per_round(recipe: Recipe, sites: int) -> int:
    return max(1, math.floor(recipe.federation.participation * sites + 0.5))


def chosen_for(recipe: Recipe, round_number: int, sites: Sequence[str]) -> list[str]:
    """A uniform draw, in site order. It follows from seed and round, and not from the method."""
    count = per_round(recipe, len(sites))
    if count >= len(sites):
        return list(sites)

    def lot(site: str) -> int:
        return derive_seed(recipe.seed, "chosen", round_number, site)

    drawn = set(heapq.nsmallest(count, sites, key=lot))
    return [site for site in sites if site in drawn]


def turns_of(recipe: Recipe, sites: Sequence[str]) -> dict[str, int]:
    """The rounds that each site of a private job must budget for. Empty if that is all of them."""
    # Only a built-in method of one stage is known to train in just the rounds that are drawn here.
    is_foreseen = recipe.method.name in METHODS and not recipe.method.traits.staged
    if not (recipe.privacy and recipe.samples_sites and is_foreseen):
        return {}
    rounds = range(1, recipe.method.rounds + 1)
    turns = Counter(site for number in rounds for site in chosen_for(recipe, number, sites))
    return {site: max(turns[site], 1) for site in sites}


def require_enough_chosen(recipe: Recipe, sites: int) -> None:
    count, method = per_round(recipe, sites), recipe.method
    needed = min(method.clusters or _FEWEST_TO_COMPARE, sites)
    if method.traits.finds_clusters and count < needed:
        raise InputError(
            f"federation.participation chooses {count} of the {sites} sites a round, and "
            f"{method.name} needs the updates of {needed} to find its clusters. Raise it, or set "
            f"method.clusters to at most {count}."
        )
