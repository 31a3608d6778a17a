"""Assigns rows to training, validation and test.

A row's split follows from a hash of its group (or its content, if it has none) and not from other
rows. So translations and duplicates stay together even when different sites hold them, and adding
rows to a file moves none of the old ones.
"""

import hashlib
import json
import random
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from datasets import Dataset, concatenate_datasets
from scipy.cluster.hierarchy import DisjointSet

from fedloom.errors import InputError
from fedloom.privacy.terms import Terms
from fedloom.recipe import Label, SiteData, SiteRecipe
from fedloom.recipe.seeds import derive_seed, unit_interval
from fedloom.storage.site_folder import SPLITS
from tasks.columns import Columns, Row
from tasks.data.rows.conversations import EARLIER_TURNS, beginnings
from tasks.data.sources import SourceRows

SplitKey = tuple[str, ...]
Numbers = dict[str, list[int]]  # of rows, by split


@dataclass(frozen=True)
class SplitRows:
    rows: Dataset  # those to split, then any given validation rows, then any given test rows
    numbers: Numbers
    given: dict[str, range]  # where those three parts are
    keys: list[SplitKey]  # equal for rows that must share a split
    drawn: list[str]  # the splits that the hash fills, and that are meant to have rows

    @property
    def left_out(self) -> int:
        """Rows that repeat a row of a given split, or share its group."""
        return len(self.rows) - sum(map(len, self.numbers.values()))

    def of(self, split: str) -> list[Row]:
        rows: list[Row] = self.rows.select(self.numbers[split]).to_list()
        return rows


def split_rows(
    given: SourceRows,
    columns: Columns,
    data: SiteData,
    seed: int,
    unit: str | None = None,
    first_rules: bool = False,
) -> SplitRows:
    """For a job without privacy. Rows that share a value in `unit` stay together, as groups do."""
    rows, parts = joined(given)
    found = contents(rows, columns)
    keys = _group_keys(rows, columns, found)
    if EARLIER_TURNS in rows.column_names and not first_rules:
        keys = _with_continuations(keys, beginnings(rows))
    if unit:
        keys = _linked(keys, unit_keys(rows, columns, unit))
    reserved = {split: _keys_of_copies(keys, found, part) for split, part in _held_out(parts)}
    return _assign(rows, parts, keys, reserved, seed, (data.validation_share, data.test_share))


def split_units(given: SourceRows, columns: Columns, recipe: SiteRecipe, terms: Terms) -> SplitRows:
    """For a private job: by the site's own key, and no unit has any effect on another.

    So a given test row keeps only its own unit out of training, and not others with its text.
    """
    rows, parts = joined(given)
    if unit := terms.unit_for(recipe):
        keys = unit_keys(rows, columns, unit)
        reserved = {split: {keys[row] for row in part} for split, part in _held_out(parts)}
    elif recipe.task.model_extra and set(terms.public_splits) - set(parts):
        # Its settings may choose the columns that are hashed.
        raise InputError(
            "A task with settings of its own needs privacy.unit or a file of its own for a public "
            "split, or a recipe could move rows into that split."
        )
    else:
        keys, reserved = _group_keys(rows, columns, contents(rows, columns)), {}
    return _assign(rows, parts, keys, reserved, terms.split_key, terms.shares_for(recipe))


def joined(given: SourceRows) -> tuple[Dataset, dict[str, range]]:
    """All rows in one table, and where each split's are."""
    named = zip(SPLITS, (given.train, given.validation, given.test), strict=True)
    tables = {split: rows for split, rows in named if rows is not None}
    parts, start = {}, 0
    for split, rows in tables.items():
        parts[split] = range(start, start + len(rows))
        start += len(rows)
    return (concatenate_datasets([*tables.values()]) if len(tables) > 1 else given.train), parts


def group_unit(given: SourceRows, columns: Columns) -> str | None:
    """The unit of a private job that names none. It follows from the header and from no value."""
    return "group" if columns.has_plain("group") and "group" in given.named else None


def unit_keys(rows: Dataset, columns: Columns, unit: str | None) -> list[SplitKey]:
    if unit:
        return [("unit", value.strip()) for value in rows[unit][:]]
    return [("content", *content) for content in contents(rows, columns)]


def position_of(key: SplitKey, seed: int) -> float:
    """Validation takes the low end of [0, 1), and test the high end."""
    return unit_interval(seed, "split", *key)


def at_most(
    rows: list[int], labels: Sequence[Label], data: SiteData, seed: int, site: str
) -> list[int]:
    """A site's training rows, within `data.shots` for each label and `data.max_train_rows`."""
    chooser = random.Random(derive_seed(seed, "keep", site))
    if data.shots:
        by_label = defaultdict(list)
        for row in chooser.sample(rows, len(rows)):
            by_label[labels[row]].append(row)
        rows = sorted(row for own in by_label.values() for row in own[: data.shots])
    if data.max_train_rows is None or len(rows) <= data.max_train_rows:
        return rows
    return chooser.sample(rows, data.max_train_rows)


def fingerprint(rows: Dataset, assignment: object) -> str:
    """Changes when a row does, or where it went."""
    digest = hashlib.sha256(json.dumps(assignment).encode())
    for batch in rows.iter(batch_size=1000):
        digest.update(json.dumps(batch, default=_digest).encode())
    return digest.hexdigest()


def contents(rows: Dataset, columns: Columns) -> list[tuple[str, ...]]:
    """Equal for rows that are copies of each other."""
    values = (
        map(_digest, rows[name][:]) if name in columns.images else rows[name][:]
        for name in columns.content
    )
    found = list(zip(*values, strict=True))
    if EARLIER_TURNS not in rows.column_names:
        return found
    # Whether there is such a column depends on other rows, so an empty cell must add nothing.
    pairs = zip(found, rows[EARLIER_TURNS][:], strict=True)
    return [(*content, turns) if turns else content for content, turns in pairs]


def _assign(
    rows: Dataset,
    parts: dict[str, range],
    keys: list[SplitKey],
    reserved: dict[str, set[SplitKey]],
    seed: int,
    shares: tuple[float, float],
) -> SplitRows:
    """A given split takes the place of its share. What it has `reserved` is in no earlier one."""
    low, high = (0.0 if s in parts else share for s, share in zip(SPLITS[1:], shares, strict=True))
    numbers: Numbers = {split: [] for split in SPLITS}
    taken: set[SplitKey] = set()
    for split, part in reversed(_held_out(parts)):
        numbers[split] += (row for row in part if keys[row] not in taken)
        taken |= reserved.get(split, set())
    for row in parts["train"]:
        if keys[row] not in taken:
            position = position_of(keys[row], seed)
            split = "validation" if position < low else "test" if position >= 1 - high else "train"
            numbers[split].append(row)
    drawn = ["train", *["test"] * bool(high), *["validation"] * bool(low)]
    return SplitRows(rows, numbers, parts, keys, drawn)


def _held_out(parts: dict[str, range]) -> list[tuple[str, range]]:
    return [(split, part) for split, part in parts.items() if split != "train"]


def _group_keys(rows: Dataset, columns: Columns, found: list[tuple[str, ...]]) -> list[SplitKey]:
    groups = rows["group"][:] if columns.has_plain("group") else [""] * len(rows)
    return [
        ("group", group) if group else ("content", *content)
        for group, content in zip(groups, found, strict=True)
    ]


def _with_continuations(keys: list[SplitKey], firsts: list[int]) -> list[SplitKey]:
    """A row without a group goes with the row that it continues, whose response it also holds.

    Not if most rows continue that one: it is then a stock greeting.
    """
    continued = Counter(firsts)
    return [
        keys[first] if key[0] == "content" and 2 * continued[first] <= len(keys) else key
        for key, first in zip(keys, firsts, strict=True)
    ]


def _linked(groups: list[SplitKey], units: list[SplitKey]) -> list[SplitKey]:
    """One key for all rows that a chain of shared groups and units connects.

    Copies of a text link nothing here: one stock phrase would chain most patients together. Nor
    do groups that chain most rows together, such as wards, since nothing could be held out.
    """
    links = DisjointSet(units)
    for group, unit in zip(groups, units, strict=True):
        if group[0] == "group":
            links.add(group)
            links.merge(group, unit)
    first = {links[next(iter(subset))]: min(subset) for subset in links.subsets()}
    keys = [first[links[unit]] for unit in units]
    [(largest, rows)] = Counter(keys).most_common(1)
    chained = {unit for unit, key in zip(units, keys, strict=True) if key == largest}
    return units if 2 * rows > len(keys) and len(chained) > 1 else keys


def _keys_of_copies(
    keys: list[SplitKey], found: list[tuple[str, ...]], part: range
) -> set[SplitKey]:
    """The keys of the rows in `part` and of their copies, which may carry another group or none."""
    held = {found[row] for row in part}
    return {key for key, content in zip(keys, found, strict=True) if content in held}


def _digest(image: bytes) -> str:
    return hashlib.sha256(image).hexdigest()
