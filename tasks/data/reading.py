"""Reads any source into a `datasets.Dataset` of text columns, checking every row."""

import math
from pathlib import Path
from typing import Any

from datasets import Dataset

from fedloom.errors import InputError, suggestion
from fedloom.recipe_file import BUILT_IN_DATA
from tasks.base import Columns
from tasks.data.cldr import cldr_rows
from tasks.data.formats import Records, file_format, file_records, hub_records
from tasks.data.icd10 import icd10_rows
from tasks.data.languages import normalise_language

_BUILT_IN = {f"{BUILT_IN_DATA}cldr": cldr_rows, f"{BUILT_IN_DATA}icd10": icd10_rows}


def read_rows(source: str, columns: Columns, hub_split: str = "train") -> Dataset:
    """`source` is an absolute path, a built-in name or a hub name. Absent values become ""."""
    table: dict[str, list[str]] = {name: [] for name in (*columns.required, *columns.optional)}
    for place, record in _records(source, hub_split):
        try:
            row = _checked(record, columns)
        except ValueError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        for name, values in table.items():
            values.append(row[name])
    if not table[columns.required[0]]:
        raise InputError(f"{source} has no rows.")
    return Dataset.from_dict(table)


def site_files(folder: Path) -> dict[str, Path]:
    """The data files of a folder, by the site name that each file's name gives."""
    files: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.is_file() and not path.name.startswith(".") and file_format(path):
            site = Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem
            if site in files:
                raise InputError(f"{files[site]} and {path} are both the file of site {site}.")
            files[site] = path
    if not files:
        raise InputError(f"The folder {folder} holds no data file. It needs one for each site.")
    return files


def _records(source: str, hub_split: str) -> Records:
    if source.startswith(BUILT_IN_DATA):
        if source not in _BUILT_IN:
            raise InputError(f"There is no data set {source}. {suggestion(source, _BUILT_IN)}")
        return ((f"row {n}", row) for n, row in enumerate(_BUILT_IN[source](), start=1))
    if Path(source).is_absolute():
        return file_records(Path(source))
    return hub_records(source, hub_split)


def _checked(record: Any, columns: Columns) -> dict[str, str]:
    if not isinstance(record, dict):
        raise ValueError("a row must be an object with named columns.")
    by_name = {name.strip().lower(): value for name, value in record.items()}
    row = {}
    for name in (*columns.required, *columns.optional):
        key = name.strip().lower()
        if name in columns.required and key not in by_name:
            raise ValueError(f"there is no column {name!r}, only {', '.join(map(repr, record))}.")
        row[name] = _text(by_name.get(key), name)
        if name in columns.required and not row[name].strip():
            raise ValueError(f"{name!r} is empty. Fill it in, or remove the row.")
    if "lang" in row:
        row["lang"] = normalise_language(row["lang"])
    if "group" in row:
        row["group"] = row["group"].strip()
    return row


def _text(value: Any, name: str) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{name!r} must be text, not {type(value).__name__}.")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError(f"{name!r} is not valid UTF-8. Save the file as UTF-8.") from None
    return text
