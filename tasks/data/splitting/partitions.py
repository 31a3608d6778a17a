"""Deals rows to simulated sites. Each function returns row numbers by site, every row once."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from fedloom.recipe.seeds import derive_seed, unit_interval
from tasks.data.splitting.skews import Counts, Shares

Partition = dict[str, list[int]]
Units = dict[tuple[str, ...], list[int]]  # the rows of each privacy unit
Value = TypeVar("Value")


def grouped(
    rows: Sequence[int], values: Sequence[Value] | dict[int, Value]
) -> dict[Value, list[int]]:
    groups = defaultdict(list)
    for row in rows:
        groups[values[row]].append(row)
    return groups


def deal_iid(rows: Sequence[int], sites: Sequence[str], seed: int) -> Partition:
    shuffled = random.Random(seed).sample(list(rows), len(rows))
    return {site: shuffled[turn :: len(sites)] for turn, site in enumerate(sites)}


def deal_by_language(
    rows: Sequence[int], languages: Sequence[str], sites: Sequence[str], own_share: float, seed: int
) -> Partition:
    """Each language keeps `own_share` of its rows at home and spreads the rest evenly.

    Homes go round the sites in the languages' alphabetical order. With spare sites a language
    has several homes; with too few, the last languages have none and are spread over all. So
    are rows without a language.
    """
    known = sorted(set(languages) - {""})
    generator = random.Random(seed)
    partition: Partition = {site: [] for site in sites}
    for language, own_rows in sorted(grouped(rows, languages).items()):
        position = known.index(language) if language else -1
        homes = _homes(language, known, sites)
        # Starting after its own home, so that each language's remainder lands somewhere else.
        turn = position % len(sites) + 1
        guests = [site for site in (*sites[turn:], *sites[:turn]) if site not in homes]
        generator.shuffle(own_rows)
        kept = round(own_share * len(own_rows))
        if not homes or not guests:
            kept = len(own_rows) if homes else 0
        for receivers, share in ((homes, own_rows[:kept]), (guests, own_rows[kept:])):
            for place, site in enumerate(receivers):
                partition[site] += share[place :: len(receivers)]
    return partition


def deal_by_hash(
    units: Units, languages: Sequence[str], sites: Sequence[str], own_share: float, key: int
) -> Partition:
    """As `deal_by_language`, but each unit goes whole to a site that no other unit affects.

    The shares then hold only on average. With one language or none, this deals evenly.
    """
    known = sorted(set(languages) - {""})
    partition: Partition = {site: [] for site in sites}
    for unit, members in units.items():
        spoken = sorted({languages[row] for row in members})
        language = spoken[derive_seed(key, "language", *unit) % len(spoken)]
        homes = _homes(language, known, sites)
        guests = [site for site in sites if site not in homes]
        stays = unit_interval(key, "home", *unit) < own_share
        receivers = (homes or guests) if stays else (guests or homes)
        partition[receivers[derive_seed(key, "site", *unit) % len(receivers)]] += members
    return partition


def deal_by_counts(
    rows: Sequence[int], labels: Sequence[int], sites: Sequence[str], counts: Counts, seed: int
) -> Partition:
    """`labels` gives each row's line in `counts`, which says how many go to each site."""
    shuffled = random.Random(seed).sample(list(rows), len(rows))
    by_label = sorted(shuffled, key=labels.__getitem__)
    receivers = np.repeat(np.tile(np.arange(len(sites)), len(counts)), counts.ravel())
    site_of = dict(zip(by_label, receivers.tolist(), strict=True))
    # In shuffled order, so that a site's first rows are not all of one label.
    return {sites[place]: own for place, own in grouped(shuffled, site_of).items()}


def deal_by_hashed_shares(
    units: Units, labels: Sequence[int], sites: Sequence[str], shares: Shares, key: int
) -> Partition:
    """As `deal_by_counts`, but each unit goes whole to a site that no other unit affects."""
    edges = np.cumsum(shares, axis=1)
    edges /= edges[:, -1:]
    partition: Partition = {site: [] for site in sites}
    for unit, members in units.items():
        held = sorted({labels[row] for row in members})
        label = held[derive_seed(key, "label", *unit) % len(held)]
        place = edges[label].searchsorted(unit_interval(key, "site", *unit), side="right")
        partition[sites[place]] += members
    return partition


def _homes(language: str, known: list[str], sites: Sequence[str]) -> list[str]:
    return list(sites[known.index(language) :: len(known)]) if language else []
