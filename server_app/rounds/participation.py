"""Which sites train in which round, under `federation.participation`."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

from fedloom.recipe import Recipe
from fedloom.recipe.seeds import derive_seed


def in_rounds(recipe: Recipe, sites: Sequence[str], is_masked: bool) -> list[str]:
    """A masked sum may need every site to answer, even one that only tests and so abstains."""
    return [site for site in sites if is_masked or site not in recipe.federation.test_only]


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
    is_foreseen = recipe.method.traits.trains_only_when_drawn
    if not (recipe.privacy and recipe.samples_sites and is_foreseen):
        return {}
    rounds = range(1, recipe.method.rounds + 1)
    turns = Counter(site for number in rounds for site in chosen_for(recipe, number, sites))
    return {site: max(turns[site], 1) for site in sites}
