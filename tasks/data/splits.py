"""Assigns rows to training, validation and test.

A row's split follows from a hash of its group (or its content, if it has none) and never from
other rows. So translations and duplicates stay together even when different sites hold them,
and adding rows to a file moves none of the old ones.
"""

import hashlib
import json
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from datasets import Dataset, concatenate_datasets

from fedloom.privacy.terms import Terms
from fedloom.recipe import Label, SiteData, SiteRecipe
from fedloom.seeds import derive_seed, unit_interval
from fedloom.site_folder import SPLITS
from tasks.base import Columns
from tasks.data.conversations import EARLIER_TURNS

SplitKey = tuple[str, ...]


@dataclass(frozen=True)
class SplitRows:
    rows: Dataset  # given test rows come last
    numbers: dict[str, list[int]]  # by split
    given: int  # the number of rows before any given test rows
    left_out: int  # rows that repeat a given test row, or share its group


def split_rows(
    rows: Dataset, test_rows: Dataset | None, columns: Columns, data: SiteData, seed: int
) -> SplitRows:
    """The same for a real site's file and for a simulation's."""
    given = len(rows)
    if test_rows is not None:
        rows = concatenate_datasets([rows, test_rows])
    reserved = reserved_keys(rows, columns, first_test_row=given)
    shares = data.validation_share, data.test_share
    return _assign(rows, split_keys(rows, columns)[:given], reserved, seed, *shares)


def split_units(
    rows: Dataset, test_rows: Dataset | None, columns: Columns, recipe: SiteRecipe, terms: Terms
) -> SplitRows:
    """For a private job: by the site's own key, and no unit has any effect on another.

    So a given test row keeps only its own unit out of training, and not others with its text.
    """
    given = len(rows)
    if test_rows is not None:
        rows = concatenate_datasets([rows, test_rows])
    unit = terms.unit_for(recipe)
    keys = unit_keys(rows, columns, unit) if unit else split_keys(rows, columns)
    reserved = set(keys[given:]) if unit else set()
    return _assign(rows, keys[:given], reserved, terms.split_key, *terms.shares_for(recipe))


def unit_keys(rows: Dataset, columns: Columns, unit: str | None) -> list[SplitKey]:
    if unit:
        return [("unit", value.strip()) for value in rows[unit][:]]
    return [("content", *content) for content in contents(rows, columns)]


def _assign(
    rows: Dataset,
    keys: list[SplitKey],
    reserved: set[SplitKey],
    seed: int,
    validation_share: float,
    test_share: float,
) -> SplitRows:
    """`keys` are those of the rows to split. Any rows after them are given test rows."""
    numbers: dict[str, list[int]] = {split: [] for split in SPLITS}
    numbers["test"] += range(len(keys), len(rows))
    if numbers["test"]:
        test_share = 0.0
    for row, key in enumerate(keys):
        if key not in reserved:
            numbers[split_of(key, seed, validation_share, test_share)].append(row)
    return SplitRows(rows, numbers, len(keys), len(rows) - sum(map(len, numbers.values())))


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


def split_keys(rows: Dataset, columns: Columns) -> list[SplitKey]:
    groups = rows["group"][:] if columns.has_plain("group") else [""] * len(rows)
    return [
        ("group", group) if group else ("content", *content)
        for group, content in zip(groups, contents(rows, columns), strict=True)
    ]


def reserved_keys(rows: Dataset, columns: Columns, first_test_row: int) -> set[SplitKey]:
    """The keys of given test rows and of their copies, which may carry another group or none."""
    if first_test_row == len(rows):
        return set()
    found = contents(rows, columns)
    tested = set(found[first_test_row:])
    keyed = zip(split_keys(rows, columns), found, strict=True)
    return {key for key, content in keyed if content in tested}


def split_of(key: SplitKey, seed: int, validation_share: float, test_share: float) -> str:
    position = unit_interval(seed, "split", *key)
    if position < validation_share:
        return "validation"
    return "test" if position >= 1 - test_share else "train"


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


def _digest(image: bytes) -> str:
    return hashlib.sha256(image).hexdigest()
