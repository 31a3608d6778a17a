"""The skewed partitions, each as a table of the share of every label that goes to every site."""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from fedloom.errors import InputError
from fedloom.recipe.data import PartitionSettings

Shares = NDArray[np.float64]  # label by site; each line adds up to 1
Counts = NDArray[np.int64]

_OWNERS_ALPHA = 10.0  # how evenly a label is split among its owners, as in FeMAM
_LABEL_SHARE_PER_GROUP = 0.3
_SMALL_TREE, _LARGE_TREE = [1, 2, 4], [2, 5, 9]
_MAX_DRAWS = 20_000
_MAX_DRAWN_SHARES = 20_000_000  # so that a hopeless search of a large table ends in seconds too


def draw_skew(settings: PartitionSettings, sizes: Counts, seed: int) -> tuple[Shares, Counts]:
    """The shares, also in whole rows of each label's size. Draws until no site is too small."""
    draw, remedy = _KINDS[settings.kind]
    generator = np.random.default_rng(seed)
    total = int(sizes.sum())
    if total < settings.sites:
        raise InputError(
            f"No training rows for some sites: there are {total} rows for {settings.sites} sites. "
            "Add rows, or use fewer sites."
        )
    least = max(1, settings.min_share * total / settings.sites)
    draws = max(1, min(_MAX_DRAWS, _MAX_DRAWN_SHARES // (len(sizes) * settings.sites)))
    # Only these two leave the sites' sizes to chance, and can get lucky after many draws.
    draws = draws if settings.kind in ("dirichlet", "quantity") else min(draws, 200)
    for _ in range(draws):
        shares = draw(settings, sizes, generator)
        counts = whole_rows(shares, sizes, generator)
        if counts.sum(axis=0).min() >= least:
            return shares, counts
    raise InputError(
        f'partition.kind = "{settings.kind}": in each of {draws:,} draws, one of the '
        f"{settings.sites} sites was empty or had less than {settings.min_share:g} of an even "
        f"share of the rows. {remedy}, use fewer sites, or lower partition.min_share."
    )


def whole_rows(shares: Shares, sizes: Counts, generator: Generator) -> Counts:
    """Systematic rounding: a label keeps its size, and each count is right on average."""
    edges = np.cumsum(shares, axis=1)
    edges = edges / edges[:, -1:] * sizes[:, None] + generator.random((len(sizes), 1))
    return np.diff(np.minimum(edges.astype(np.int64), sizes[:, None]), axis=1, prepend=0)


def planted_groups(settings: PartitionSettings, labels: int) -> list[list[int]]:
    """For each site, its group at each tier. Empty for the kinds that plant none."""
    if settings.kind == "cluster":
        return _paths([settings.groups], settings.sites)
    if settings.kind == "multi-level":
        return _paths(_tree(settings, labels), settings.sites)
    return []


def _dirichlet(settings: PartitionSettings, sizes: Counts, generator: Generator) -> Shares:
    return generator.dirichlet(np.full(settings.sites, settings.alpha), len(sizes))


def _quantity(settings: PartitionSettings, sizes: Counts, generator: Generator) -> Shares:
    logs = generator.normal(0, settings.sigma, settings.sites)
    weights = np.exp(logs - logs.max())
    return np.tile(weights / weights.sum(), (len(sizes), 1))


def _shards(settings: PartitionSettings, sizes: Counts, generator: Generator) -> Shares:
    """Shards end where labels do, so no site gets a stray sliver of one more label."""
    labels, shards = len(sizes), settings.sites * settings.shards_per_site
    pieces = np.ones(labels, np.int64)
    for _ in range(shards - labels):
        pieces[np.argmax(sizes / pieces)] += 1
    held = np.zeros((labels, settings.sites))
    label_of_piece = generator.permutation(np.repeat(np.arange(labels), pieces))
    np.add.at(held, (label_of_piece, np.arange(len(label_of_piece)) % settings.sites), 1)
    return held / pieces[:, None]


def _class_split(settings: PartitionSettings, sizes: Counts, generator: Generator) -> Shares:
    if len(sizes) < settings.sites:
        raise InputError(
            f'partition.kind = "class-split" gives each site labels of its own, and there are '
            f'{len(sizes)} for {settings.sites} sites. Use fewer sites, or "shards".'
        )
    return np.eye(settings.sites)[generator.permutation(len(sizes)) % settings.sites]


def _cluster(settings: PartitionSettings, sizes: Counts, generator: Generator) -> Shares:
    labels, groups = len(sizes), settings.groups
    fewest = math.ceil(labels / groups)
    each = settings.labels_per_group or max(fewest, round(_LABEL_SHARE_PER_GROUP * labels))
    if not fewest <= each <= labels:
        raise InputError(
            f"partition.labels_per_group must be from {fewest} to {labels}, for {groups} groups "
            f"to cover the {labels} labels."
        )
    if math.comb(labels, each) < groups:
        raise InputError(
            f"{groups} groups cannot all differ if each has {each} of {labels} labels. Lower "
            "partition.groups, or change partition.labels_per_group."
        )
    order = generator.permutation(labels)
    owned: list[set[int]] = []
    for group in range(groups):
        first = order[group::groups]
        others = generator.permutation(np.setdiff1d(order, first))
        chosen = {*first, *others[: each - len(first)]}
        while chosen in owned:  # then another group has its first labels already
            chosen = set(generator.permutation(labels)[:each])
        owned.append(chosen)
    by_site = [owned[group] for (group,) in planted_groups(settings, labels)]
    return _among_owners(by_site, labels, generator)


def _multi_level(settings: PartitionSettings, sizes: Counts, generator: Generator) -> Shares:
    labels = len(sizes)
    tree = _tree(settings, labels)
    each = settings.labels_per_node or _labels_per_node(tree, labels)
    if len(each) != len(tree):
        raise InputError(f"partition.labels_per_node needs one number for each tier of {tree}.")
    needed = [nodes * count for nodes, count in zip(tree, each, strict=True)]
    if sum(needed) > labels:
        raise InputError(
            f"The tree {tree} needs {sum(needed)} labels, and there are {labels}. Use a smaller "
            "partition.tree or partition.labels_per_node."
        )
    needed[0] += labels - sum(needed)
    by_tier = np.split(generator.permutation(labels), np.cumsum(needed)[:-1])
    by_site = [
        {label for tier, node in enumerate(path) for label in by_tier[tier][node :: tree[tier]]}
        for path in planted_groups(settings, labels)
    ]
    return _among_owners(by_site, labels, generator)


def _tree(settings: PartitionSettings, labels: int) -> list[int]:
    fits_large = labels >= sum(_LARGE_TREE) and settings.sites >= 2 * _LARGE_TREE[-1]
    return settings.tree or (_LARGE_TREE if fits_large else _SMALL_TREE)


def _labels_per_node(tree: Sequence[int], labels: int) -> list[int]:
    """About as many labels in each tier. For 100 labels, this gives the paper's 19, 7 and 3."""
    each: list[int] = []
    for tiers_left, nodes in reversed(list(enumerate(tree, start=1))):
        each.insert(0, max(1, labels // (tiers_left * nodes)))
        labels -= each[0] * nodes
    return each


def _paths(tree: Sequence[int], sites: int) -> list[list[int]]:
    if tree[-1] > sites:
        raise InputError(
            f"The partition has {tree[-1]} groups for {sites} sites. Raise partition.sites, or "
            "ask for fewer in partition.groups or partition.tree."
        )
    paths = []
    for site in range(sites):
        node, below, path = site, sites, list[int]()
        for nodes in reversed(tree):
            node, below = node * nodes // below, nodes
            path.insert(0, node)
        paths.append(path)
    return paths


def _among_owners(by_site: Sequence[set[int]], labels: int, generator: Generator) -> Shares:
    owns = np.array([[label in own for own in by_site] for label in range(labels)])
    weights = owns * generator.gamma(_OWNERS_ALPHA, size=owns.shape)  # a Dirichlet, once scaled
    shares: Shares = weights / weights.sum(axis=1, keepdims=True)
    return shares


_KINDS: dict[str, tuple[Callable[[PartitionSettings, Counts, Generator], Shares], str]] = {
    "dirichlet": (_dirichlet, "Raise partition.alpha"),
    "quantity": (_quantity, "Lower partition.sigma"),
    "shards": (_shards, "Raise partition.shards_per_site"),
    "class-split": (_class_split, "Choose shards"),
    "cluster": (_cluster, "Raise partition.labels_per_group"),
    "multi-level": (_multi_level, "Use a smaller partition.tree"),
}
SKEWED_KINDS = frozenset(_KINDS)
