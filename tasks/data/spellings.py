"""Gives each label and id one spelling in all the rows, and tells a missing label from a class."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import pyarrow as pa

from tasks.data.labels import name_key

NO_LABEL = frozenset(("-1", "-100"))  # as the hub, scikit-learn and PyTorch write it

_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def spelling_groups(tables: Iterable[pa.Table], column: str) -> dict[str, Counter[str]]:
    """The rows of each spelling, in the order of their first use, by what the spellings share."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for table in tables:
        for spelling, rows in Counter(table[column].to_pylist()).items():
            groups[name_key(spelling)][spelling] += rows
    return groups


def label_spellings(groups: dict[str, Counter[str]], listed: Sequence[str]) -> dict[str, str]:
    """The changes that give each label its listed spelling, or its shortest and commonest."""
    wanted = {name_key(name): name for name in reversed(listed)}
    changes: dict[str, str] = {}
    for key, counts in groups.items():
        best = wanted.get(key) or min(counts, key=lambda one: (len(one), -counts[one], one))
        changes |= {spelling: best for spelling in counts if spelling != best}
    return changes


def id_spellings(groups: dict[str, Counter[str]]) -> dict[str, str]:
    """The first spelling holds, since it decides a split, and added rows must move no others."""
    return {other: first for first, *others in groups.values() for other in others}


def respelled(table: pa.Table, column: str, changes: dict[str, str]) -> pa.Table:
    if not changes:
        return table
    cells = [changes.get(cell, cell) for cell in table[column].to_pylist()]
    field = table.field(column)
    return table.set_column(table.column_names.index(column), field, pa.array(cells, field.type))


def is_on_scale(code: str, labels: set[str]) -> bool:
    """Whether a code for no label is a class, as in -1 and 1. Beside 0 and 1, nothing tells."""
    if labels >= {"0", "1"} or not all(map(_NUMBER.fullmatch, labels)):
        return False
    others = sorted(map(float, labels - NO_LABEL)) or [0.0]
    return others[0] < 0 or others[-1] in (0, -float(code))
