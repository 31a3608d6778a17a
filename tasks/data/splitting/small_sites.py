"""Gives a small site the rows of a split that the hash happened to leave it without.

Never in a private job, where one unit's split may not depend on another's.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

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
    if not (columns.labels and task.labels):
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
    groups, order = _Groups(sites, keys, usable, wanted), list(wanted)
    for rank, split in enumerate(order):
        for site in sites:
            if groups.counts[site, split] >= wanted[split]:
                continue
            nearest = sorted(
                groups.held[site], key=lambda key: abs(position_of(key, seed) - _NEAREST[split])
            )
            for gives_way in ((), order[rank + 1 :]):  # first those that no site needs
                for key in nearest:
                    is_free = groups.splits[key] in gives_way or not groups.is_needed(key)
                    if is_free and groups.counts[site, split] < wanted[split]:
                        groups.move(key, split)
    for held in sites.values():
        rows = [row for split in order for row in held[split]]
        held.update({split: [] for split in order})
        for row in rows:
            held[groups.splits[keys[row]]].append(row)


class _Groups:
    """Each group's split, and the sites at which it has a usable row."""

    def __init__(
        self,
        sites: Mapping[str, Numbers],
        keys: Sequence[SplitKey],
        usable: Sequence[bool],
        wanted: Mapping[str, int],
    ) -> None:
        self._wanted = wanted
        self.splits = {keys[row]: s for own in sites.values() for s in wanted for row in own[s]}
        self.held = {
            site: {keys[row] for split in wanted for row in own[split] if usable[row]}
            for site, own in sites.items()
        }
        self.counts = Counter((s, self.splits[key]) for s in sites for key in self.held[s])

    def is_needed(self, key: SplitKey) -> bool:
        """Whether some site would have too few groups in this one's split without it."""
        split = self.splits[key]
        return any(self.counts[site, split] <= self._wanted[split] for site in self._holders[key])

    def move(self, key: SplitKey, split: str) -> None:
        for site in self._holders[key]:
            self.counts[site, self.splits[key]] -= 1
            self.counts[site, split] += 1
        self.splits[key] = split

    @cached_property
    def _holders(self) -> dict[SplitKey, list[str]]:
        holders = defaultdict(list)
        for site, keys in self.held.items():
            for key in keys:
                holders[key].append(site)
        return holders
