"""Gives each label and id one spelling in all the rows, and tells a missing label from a class."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

import pyarrow as pa

from fedloom.errors import InputError
from fedloom.report.wording import listed
from tasks.data.folders.parts import Part
from tasks.data.labels import name_key
from tasks.data.rows.problems import ReadLog

Tables = dict[Part, pa.Table]

_NO_LABEL = frozenset(("-1", "-100"))  # as the hub, scikit-learn and PyTorch write it
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_IF_A_CLASS = "If it is a class, list it with the others in task.labels."


def respell_labels(tables: Tables, column: str, given: Sequence[str], log: ReadLog) -> None:
    """Each gets its given spelling, or else its shortest and commonest."""
    wanted = {name_key(name): name for name in reversed(given)}

    def best(key: str, rows: Counter[str]) -> str:
        return wanted.get(key) or min(rows, key=lambda one: (len(one), -rows[one], one))

    if changes := _respell(tables, column, best):
        merged = listed([f"{other[:40]!r} as {one[:40]!r}" for other, one in changes.items()])
        log.notes.append(f"A label has one spelling, so these are read alike: {merged}.")


def respell_ids(tables: Tables, column: str, called: str, log: ReadLog) -> None:
    """The first spelling holds, since it decides a split, and added rows must move no others."""
    if changes := _respell(tables, column, lambda key, rows: next(iter(rows))):
        log.notes.append(
            f"{called} that differ only as P1 and p1 do, or 1 and 1.0, are read as one "
            f"({len(changes):,} of them)."
        )


def missing_labels(tables: Tables, column: str) -> set[str]:
    """The codes such as -1 that are no class here. Held-out rows may not all have one."""
    held = defaultdict[str, set[str]](set)
    for part, table in tables.items():
        held[part.split].update(map(name_key, table[column].unique().to_pylist()))
    if not held["train"]:
        return set()
    for split in ("validation", "test"):
        if held[split] and held[split] <= _NO_LABEL:
            first = next(part for part in tables if part.split == split)
            raise InputError(
                f"{first.name}: the {split} rows have no labels, since {column!r} is "
                f"{' or '.join(sorted(held[split]))} in all of them. Give labelled rows, or the "
                "training rows alone."
            )
    every = set[str]().union(*held.values())
    return {c for c in every & _NO_LABEL if not (c in held["train"] and _is_class(c, every))}


def refuse_unlabelled(tables: Tables, column: str, missing: set[str], log: ReadLog) -> None:
    for part, table in tables.items():
        keys = [name_key(cell) for cell in table[column].to_pylist()]
        for number, key in enumerate(keys, 1):
            if key in missing:
                cause = f"{column!r} is {key}, which stands for no label. {_IF_A_CLASS}"
                log.refuse(part.name, f"record {number}", cause)
        tables[part] = table.filter(pa.array([key not in missing for key in keys], pa.bool_()))


def _respell(
    tables: Tables, column: str, choose: Callable[[str, Counter[str]], str]
) -> dict[str, str]:
    """`choose` gets what some spellings share, and their rows in the order of their first use."""
    groups: dict[str, Counter[str]] = defaultdict(Counter)
    for table in tables.values():
        for spelling, count in Counter(table[column].to_pylist()).items():
            groups[name_key(spelling)][spelling] += count
    chosen = {key: choose(key, rows) for key, rows in groups.items()}
    changes = {one: chosen[key] for key in groups for one in groups[key] if one != chosen[key]}
    for part, table in tables.items() if changes else ():
        cells = [changes.get(cell, cell) for cell in table[column].to_pylist()]
        place, field = table.column_names.index(column), table.field(column)
        tables[part] = table.set_column(place, field, pa.array(cells, field.type))
    return changes


def _is_class(code: str, labels: set[str]) -> bool:
    """Whether a code for no label is a class, as in -1 and 1. Beside 0 and 1, nothing tells."""
    if labels >= {"0", "1"} or not all(map(_NUMBER.fullmatch, labels)):
        return False
    others = sorted(map(float, labels - _NO_LABEL)) or [0.0]
    return others[0] < 0 or others[-1] in (0, -float(code))
