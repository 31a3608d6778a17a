"""Reads a cell that has any number of labels. A row holds them as a JSON list."""

import csv
import json
import re
from typing import Any

from tasks.data.labels import name_key
from tasks.data.rows.cells import as_list, as_name, is_filled, is_list

_SEPARATOR = re.compile(r"[;|\n]")
# As R, PostgreSQL, NumPy and Python print lists, sets and tuples.
_PRINTED = re.compile(
    r"""(?s)c\((".*")\)|(?:character\(0\)|set\(\))()|\{([^{}]*)\}|\[([^][]*)\]|\((['"].*)\)"""
)


def as_label_list(value: Any, name: str) -> str:
    """From a list, or from text such as "I10; E11.9". An empty cell is a row without labels."""
    if (
        isinstance(value, str)
        and not is_list(value)
        and (inner := _PRINTED.fullmatch(value.strip()))
    ):
        value = _printed(inner[inner.lastindex or 0])
    if is_list(value):
        parts = as_list(value, name)
    else:
        parts = _parts(value, name) if is_filled(value) else []
    labels = [label for part in parts if (label := as_name(part, name))]
    once = {name_key(label): label for label in reversed(labels)}
    if len(labels) > 1 and once.keys() <= {"0", "1", "true", "false"}:
        raise ValueError(f"{name!r} has a mark for each label. List the names of the row's labels.")
    return json.dumps(sorted(once.values()), ensure_ascii=False)


def looks_joined(label: str) -> bool:
    """Whether what was read as one label may be several."""
    return ";" in label or "|" in label


def _printed(items: str) -> list[str]:
    if "," not in items and re.fullmatch(r"[\d\s.]*", items):  # NumPy's numbers
        return items.split()
    [found] = csv.reader(
        [items.replace("\n", " ")],
        quotechar="'" if items[:1] == "'" else '"',
        skipinitialspace=True,
    )
    return found


def _parts(value: Any, name: str) -> list[Any]:
    if not isinstance(value, str):
        return [value]
    if _SEPARATOR.search(value):
        return _SEPARATOR.split(value)
    if "," not in value:
        return [value]
    parts = value.split(",")
    if any(len(part.split()) > 1 for part in parts):
        raise ValueError(
            f"cannot tell whether the comma in {name!r} parts two labels. Put semicolons between "
            "labels, and one after a lone label that has a comma."
        )
    return parts
