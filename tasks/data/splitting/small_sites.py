"""Gives a small site the rows of a split that the hash happened to leave it without.

Never in a private job, where one unit's split may not depend on another's.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product

from datasets import Dataset

from fedloom.recipe import SiteRecipe, TaskSettings
from tasks.columns import Columns
from tasks.data.labels import Labels
from tasks.data.reading import row_labels
from tasks.data.sources import SourceRows
from tasks.data.splitting.splits import Numbers, SplitKey, SplitRows, position_of, split_rows

_NEAREST = {"validation": 0.0, "train": 0.5, "test": 1.0}


def split_one_site(
    given: SourceRows, columns: Columns, recipe: SiteRecipe, unit: str | None = None, least: int = 1
) -> SplitRows:
    """For a job without privacy, at a site that knows no other's rows.

    A split of fewer than `least` groups is of no use there. So a held-out one is filled up to
    that, unless this would take more than half of the groups from training.
    """
    divided = split_rows(given, columns, recipe.data, recipe.seed, unit)
    usable = usable_rows(divided.rows, columns, recipe.task)
    rows = (row for split in divided.drawn for row in divided.numbers[split] if usable[row])
    groups = len({divided.keys[row] for row in rows})
    wanted = {
        split: least if groups >= 2 * rank * least else 1
        for rank, split in enumerate(divided.drawn)
    }
    fill_splits({"": divided.numbers}, divided.keys, usable, wanted, recipe.seed)
    return divided


def usable_rows(rows: Dataset, columns: Columns, task: TaskSettings) -> list[bool]:
    """False for those that a site will leave out, since `task.labels` lacks their label."""
    if not (columns.has_one_label and task.labels):
        return [True] * len(rows)
    labels, listed = row_labels(rows, columns), Labels(task)
    known = {label for label in set(labels) if listed.find(label) is not None}
    return [label in known for label in labels]


def fill_splits(
    sites: Mapping[str, Numbers],
    keys: Sequence[SplitKey],
    usable: Sequence[bool],
    wanted: Mapping[str, int],
    seed: int,
) -> None:
    """Moves whole groups, at all sites at once, until each site has the `wanted` number by split.

    An earlier split of `wanted` goes before a later one, and takes the groups that a larger share
    would have taken next. A row stays at its site, and counts only if it is `usable`.
    """
    order = list(wanted)
    if all(_has(own[s], wanted[s], keys, usable) for own in sites.values() for s in order):
        return
    split_of = {keys[row]: s for own in sites.values() for s in order for row in own[s]}
    held = {
        site: {keys[row] for split in order for row in own[split] if usable[row]}
        for site, own in sites.items()
    }
    counts = Counter((site, split_of[key]) for site in sites for key in held[site])
    for (rank, split), site in product(enumerate(order), sites):
        if counts[site, split] >= wanted[split]:
            continue
        nearest = sorted(held[site], key=lambda key: abs(position_of(key, seed) - _NEAREST[split]))
        for gives_way, key in product(((), order[rank + 1 :]), nearest):  # first what none needs
            old, holders = split_of[key], [other for other in sites if key in held[other]]
            if old in gives_way or all(counts[other, old] > wanted[old] for other in holders):
                counts.subtract((other, old) for other in holders)
                counts.update((other, split) for other in holders)
                split_of[key] = split
            if counts[site, split] >= wanted[split]:
                break
    for own in sites.values():
        rows = [row for split in order for row in own[split]]
        own.update({s: [row for row in rows if split_of[keys[row]] == s] for s in order})


def _has(
    rows: Sequence[int], groups: int, keys: Sequence[SplitKey], usable: Sequence[bool]
) -> bool:
    seen = set()
    for row in filter(usable.__getitem__, rows):
        seen.add(keys[row])
        if len(seen) >= groups:
            return True
    return False
