"""Assigns rows to training, validation and test.

A row's split follows from a hash of its group (or its content, if it has none) and never from
other rows. So translations and duplicates stay together even when different sites hold them,
and adding rows to a file moves none of the old ones.
"""

from datasets import Dataset

from fedloom.seeds import unit_interval
from tasks.base import Columns

SplitKey = tuple[str, ...]


def split_keys(rows: Dataset, columns: Columns) -> list[SplitKey]:
    return [
        ("group", group) if group else ("content", *content)
        for group, content in zip(rows["group"][:], _contents(rows, columns), strict=True)
    ]


def reserved_keys(rows: Dataset, columns: Columns, first_test_row: int) -> set[SplitKey]:
    """The keys of given test rows and of their copies, which may carry another group or none."""
    if first_test_row == len(rows):
        return set()
    contents = _contents(rows, columns)
    tested = set(contents[first_test_row:])
    keyed = zip(split_keys(rows, columns), contents, strict=True)
    return {key for key, content in keyed if content in tested}


def split_of(key: SplitKey, seed: int, validation_share: float, test_share: float) -> str:
    position = unit_interval(seed, "split", *key)
    if position < validation_share:
        return "validation"
    return "test" if position >= 1 - test_share else "train"


def _contents(rows: Dataset, columns: Columns) -> list[tuple[str, ...]]:
    return list(zip(*(rows[name][:] for name in columns.content), strict=True))
