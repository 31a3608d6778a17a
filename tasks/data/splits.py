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
    table = rows.to_dict()
    contents = zip(*(table[name] for name in columns.content), strict=True)
    return [
        ("group", group) if group else ("content", *content)
        for group, content in zip(table["group"], contents, strict=True)
    ]


def split_of(key: SplitKey, seed: int, validation_share: float, test_share: float) -> str:
    position = unit_interval(seed, "split", *key)
    if position < validation_share:
        return "validation"
    return "test" if position >= 1 - test_share else "train"
