"""Writes predictions as JSON Lines, CSV or a workbook."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from fedloom.errors import InputError, file_errors
from fedloom.report.spreadsheets import Record, as_csv, as_workbook

_WRITERS: dict[str, Callable[[Sequence[Record]], bytes]] = {
    ".jsonl": lambda lines: "".join(f"{_as_json(line)}\n" for line in lines).encode(),
    # Without the mark, Excel takes a file for one in the machine's own code page.
    ".csv": lambda lines: as_csv([], _flat(lines)).encode("utf-8-sig"),
    ".xlsx": lambda lines: as_workbook([], _flat(lines)),
}


def require_writable(path: Path, inputs: Sequence[Record]) -> None:
    """Refuses now what would otherwise fail after all the predicting."""
    if path.suffix.lower() not in _WRITERS:
        raise InputError(f"--out must end in one of {', '.join(_WRITERS)}.")
    if path.exists():
        raise InputError(f"{path} exists already. Choose a new file.")
    if not path.parent.is_dir():
        raise InputError(f"There is no folder {path.parent}.")
    _WRITERS[path.suffix.lower()](inputs)


def write_predictions(path: Path, lines: Sequence[Record]) -> None:
    content = _WRITERS[path.suffix.lower()](lines)
    with file_errors(f"Cannot write {path}"):
        path.write_bytes(content)


def _flat(lines: Sequence[Record]) -> list[Record]:
    """With a column for each label's probability, and JSON for any other nested value."""
    rows: list[Record] = []
    for line in lines:
        row = {n: _as_json(c) if isinstance(c, dict | list) else c for n, c in line.items()}
        if "prediction" in line and isinstance(line.get("probabilities", ""), dict | None):
            del row["probabilities"]
            for label, chance in (line["probabilities"] or {}).items():
                name = f"probability: {label}"
                if name in row:  # the input is an earlier output
                    row[f"input_{name}"] = row.pop(name)
                row[name] = chance
        rows.append(row)
    return rows


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
