"""Reads the records of a file or a hub data set, each with the place that it came from.

Files are parsed here and not by the loaders of `datasets`, which guess types (007 becomes
7, a date becomes a timestamp), name no line in their errors, and leave a copy of the rows in a
cache folder.
"""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import ClassLabel, Dataset, Features, disable_progress_bars, load_dataset
from pyarrow import parquet

from fedloom.errors import InputError, first_line
from fedloom.recipe.loading import CONLL_ENDINGS
from tasks.data.formats.conll_files import conll_records, is_conll
from tasks.data.formats.csv_files import delimited_records
from tasks.data.formats.json_files import json_records
from tasks.data.formats.workbooks import workbook_records
from tasks.data.rows.schema import Records, Schema

_BATCH_ROWS = 1000

disable_progress_bars()


def file_format(path: Path) -> str | None:
    """The ending that decides how `path` is read, or None if it is no data file."""
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    is_packed_twice = ending in (".parquet", ".xlsx", ".xlsm") and path.suffix.lower() == ".gz"
    return ending if ending in _READERS and not is_packed_twice else None


def is_saved_data_set(path: Path) -> bool:
    """Whether it is a folder that `Dataset.save_to_disk` wrote."""
    return (path / "state.json").is_file() and (path / "dataset_info.json").is_file()


def file_records(path: Path, schema: Schema, notes: list[str]) -> Records:
    """Adds to `notes` what it found out about the file as a whole."""
    if is_saved_data_set(path):
        fault = f"Cannot read {path} as a saved data set"
        return _data_set_records(partial(Dataset.load_from_disk, str(path)), fault)
    if path.is_dir():
        raise InputError(f"{path} is a folder, and this task reads a data file.")
    if not path.is_file():
        raise InputError(f"There is no data file {path}.")
    ending = file_format(path)
    if ending is None:
        raise InputError(
            f"Cannot tell the format of {path}. Save it as .jsonl, .json, .csv or .tsv (plain or "
            ".gz), .xlsx or .parquet."
        )
    if schema.columns.shape == "entities" and ending in (".txt", ".tsv") and is_conll(path, schema):
        return conll_records(path, schema, notes)
    return _READERS[ending](path, schema, notes)


def hub_records(name: str, split: str) -> Records:
    fault = f"{name!r} is no file or folder here, and no hub data set with a {split} split"
    return _data_set_records(partial(load_dataset, name, split=split), fault)


def _data_set_records(load: Callable[[], Dataset], fault: str) -> Records:
    try:
        dataset = load()
    except Exception as error:  # those of the hub's client, of json, of Arrow and of the disk
        raise InputError(f"{fault}: {first_line(error)}") from error
    return _stored_values(dataset.with_format("arrow").iter(_BATCH_ROWS), dataset.features)


def _parquet_records(path: Path, schema: Schema, notes: list[str]) -> Records:
    try:
        with parquet.ParquetFile(path) as file:
            arrow_schema = file.schema_arrow
            is_described = b"huggingface" in (arrow_schema.metadata or {})
            features = Features.from_arrow_schema(arrow_schema) if is_described else {}
            yield from _stored_values(file.iter_batches(_BATCH_ROWS), features)
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def _stored_values(batches: Iterable[Any], features: dict[str, Any]) -> Records:
    """Images stay undecoded, and class numbers become their names."""
    classes = {
        column: dict(enumerate(inner.names))
        for column, feature in features.items()
        if isinstance(inner := getattr(feature, "feature", feature), ClassLabel)
    }
    records = (record for batch in batches for record in batch.to_pylist())
    for number, record in enumerate(records, start=1):
        named = {column: _named(record[column], names) for column, names in classes.items()}
        yield f"row {number}", record | named


def _named(cell: Any, names: dict[int, str]) -> Any:
    return list(map(names.get, cell)) if isinstance(cell, list) else names.get(cell)


_READERS: dict[str, Callable[[Path, Schema, list[str]], Records]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), json_records),
    **dict.fromkeys((".csv", ".tsv", ".txt"), delimited_records),
    **dict.fromkeys((".xlsx", ".xlsm"), workbook_records),
    **dict.fromkeys(CONLL_ENDINGS, conll_records),
    ".parquet": _parquet_records,
}
