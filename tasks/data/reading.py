"""Reads any source into a `datasets.Dataset` of text and image columns, checking every row."""

import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from fedloom.errors import InputError, suggestion
from fedloom.recipe import Label
from fedloom.recipe_file import BUILT_IN_DATA
from tasks.base import Columns
from tasks.data.cldr import cldr_rows
from tasks.data.digits import digit_rows
from tasks.data.folders import image_records, is_image_file
from tasks.data.formats import Number, Records, file_records, hub_records
from tasks.data.icd10 import icd10_rows
from tasks.data.images import check_image
from tasks.data.languages import normalise_language

_BUILT_IN: dict[str, Callable[[], Iterator[Mapping[str, Any]]]] = {
    f"{BUILT_IN_DATA}cldr": cldr_rows,
    f"{BUILT_IN_DATA}digits": digit_rows,
    f"{BUILT_IN_DATA}icd10": icd10_rows,
}


def read_rows(source: str, columns: Columns, hub_split: str = "train") -> Dataset:
    """`source` is an absolute path, a built-in name or a hub name. Absent values become ""."""
    table: dict[str, list[str | bytes]] = {name: [] for name in columns.names}
    folder = Path(source).parent
    for place, record in _records(source, columns, hub_split):
        try:
            row = _checked(record, columns, folder)
        except ValueError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        for name, values in table.items():
            values.append(row[name])
    if not table[columns.required[0]]:
        raise InputError(f"{source} has no rows.")
    types = {name: pa.large_binary() if name in columns.images else pa.string() for name in table}
    return Dataset(pa.table(table, pa.schema(types)), fingerprint="rows")


def row_labels(rows: Dataset, columns: Columns) -> list[Label]:
    """Empty if the columns have no labels."""
    return list(zip(*(rows[name][:] for name in columns.labels), strict=True))


def row_languages(rows: Dataset, columns: Columns) -> list[str]:
    return rows["lang"][:] if columns.has_plain("lang") else [""] * len(rows)


def _records(source: str, columns: Columns, hub_split: str) -> Records:
    if source.startswith(BUILT_IN_DATA):
        if source not in _BUILT_IN:
            raise InputError(f"There is no data set {source}. {suggestion(source, _BUILT_IN)}")
        return ((f"row {n}", row) for n, row in enumerate(_BUILT_IN[source](), start=1))
    path = Path(source)
    if not path.is_absolute():
        return hub_records(source, hub_split)
    if columns.images and (path.is_dir() or is_image_file(path)):
        return image_records(path, columns)
    return file_records(path)


def _checked(record: Any, columns: Columns, folder: Path) -> dict[str, str | bytes]:
    if not isinstance(record, dict):
        raise ValueError("a row must be an object with named columns.")
    by_name = {name.strip().lower(): value for name, value in record.items()}
    row: dict[str, str | bytes] = {}
    for name in columns.names:
        key = name.strip().lower()
        if name in columns.required and key not in by_name:
            raise ValueError(f"there is no column {name!r}, only {', '.join(map(repr, record))}.")
        value = by_name.get(key)
        if name in columns.images:
            row[name] = _image(value, name, folder)
            continue
        text = _label(value, name) if name in columns.labels else _text(value, name)
        if name in columns.required and not text.strip():
            raise ValueError(f"{name!r} is empty. Fill it in, or remove the row.")
        if text and name in ("lang", "group") and name not in columns.labels:
            text = normalise_language(text) if name == "lang" else text.strip()
        row[name] = text
    return row


def _label(value: Any, name: str) -> str:
    """One gap in a column of whole numbers makes most tools save all of them as floats."""
    if isinstance(value, float) or (isinstance(value, Number) and "." in value):
        value = int(float(value)) if float(value).is_integer() else value
    return _text(value, name).strip()


def _image(value: Any, name: str, folder: Path) -> bytes:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if not value:
        raise ValueError(f"{name!r} is empty. Fill it in, or remove the row.")
    if isinstance(value, str):
        path = folder / value.strip()
        try:
            value = path.read_bytes()
        except OSError as error:
            raise ValueError(f"cannot read the image {path}: {error.strerror}.") from None
    if not isinstance(value, bytes):
        raise ValueError(f"{name!r} must be an image file or its path, not {type(value).__name__}.")
    try:
        check_image(value)
    except ValueError as error:
        raise ValueError(f"the image {error}") from None
    return value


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
