"""Reads the records of a file or a hub data set, each with the place that it came from.

Files are parsed here and not by the loaders of `datasets`, which guess types (007 becomes
7, a date becomes a timestamp), name no line in their errors, and leave a copy of the rows in a
cache folder.
"""

import csv
import gzip
import io
import json
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from datasets import ClassLabel, Dataset, disable_progress_bars, load_dataset
from pyarrow import parquet

from fedloom.errors import InputError, first_line

Records = Iterator[tuple[str, Any]]

disable_progress_bars()


class Number(str):
    """A JSON number as it was written: 1.50 is an answer, not 1.5."""


def file_format(path: Path) -> str | None:
    """The ending that decides how `path` is read, or None if it is no data file."""
    ending = Path(path.name.lower().removesuffix(".gz")).suffix
    return ending if ending in _TEXT_READERS or path.suffix.lower() == ".parquet" else None


def file_records(path: Path) -> Records:
    if not path.is_file():
        raise InputError(f"There is no data file {path}.")
    ending = file_format(path)
    if ending is None:
        raise InputError(
            f"Cannot tell the format of {path}. Use .jsonl, .json, .csv or .tsv (plain or .gz), "
            "or .parquet."
        )
    if ending == ".parquet":
        yield from _numbered(_stored_values(read_parquet(path)))
        return
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as raw:
            encoding = "utf-16" if raw.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
            # Undecodable bytes are kept as surrogates, so that the row's check can name the line.
            text = io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline="")
            yield from _TEXT_READERS[ending](text, path)
    except (OSError, EOFError, zlib.error, UnicodeError, RecursionError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error


def hub_records(name: str, split: str) -> Records:
    try:
        dataset = load_dataset(name, split=split)
    except Exception as error:  # the hub client raises many unrelated types
        raise InputError(
            f"{name!r} is no file or folder here, and the hub has no such data set with a "
            f"{split} split ({first_line(error)})."
        ) from error
    return _numbered(_stored_values(dataset))


def read_parquet(path: Path) -> Dataset:
    try:
        return Dataset(parquet.ParquetFile(path).read(), fingerprint="rows")
    except Exception as error:
        raise InputError(f"Cannot read {path} as Parquet: {first_line(error)}") from error


def _stored_values(dataset: Dataset) -> Iterator[dict[str, Any]]:
    """Images stay undecoded, and class numbers become their names."""
    classes = {
        column: dict(enumerate(feature.names))
        for column, feature in dataset.features.items()
        if isinstance(feature, ClassLabel)
    }
    for batch in dataset.with_format("arrow").iter(batch_size=1000):
        for record in batch.to_pylist():
            yield record | {column: names.get(record[column]) for column, names in classes.items()}


def _numbered(records: Iterable[Any]) -> Records:
    return ((f"row {number}", record) for number, record in enumerate(records, start=1))


def _json(file: IO[str], path: Path) -> Records:
    """JSON Lines or one array, whatever the file's ending says."""
    is_first = True
    for number, line in enumerate(file, start=1):
        if is_first and line.lstrip().startswith("["):
            yield from _numbered(_parse_json(line + file.read(), path, first_line_number=number))
        elif line.strip():
            is_first = False
            yield f"line {number}", _parse_json(line.rstrip(), path, first_line_number=number)


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    try:
        return json.loads(text, parse_int=str, parse_float=Number)
    except json.JSONDecodeError as error:
        line = first_line_number + error.lineno - 1
        raise InputError(f"{path}, line {line}: not valid JSON ({error.msg}).") from None


def _delimited(file: IO[str], path: Path) -> Records:
    csv.field_size_limit(2**31 - 1)
    heading = file.readline()
    delimiter = max(",;\t", key=heading.count)
    spaced = f"{delimiter} " in heading  # then a space follows the delimiter in the rows too
    header = next(csv.reader([heading], delimiter=delimiter, skipinitialspace=spaced), [])
    names = [name.strip().lower() for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise InputError(f"{path}, line 1: two columns have the same name.")
    reader = csv.reader(file, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    line = 2
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                if len(cells) != len(header):
                    raise InputError(
                        f"{path}, line {line}: {len(cells)} cells, but the header on line 1 has "
                        f"{len(header)}. Remove any title above the column names, and put text "
                        f"that contains {delimiter!r} in double quotes."
                    )
                yield f"line {line}", dict(zip(header, cells, strict=True))
            line = reader.line_num + 2
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: not valid CSV ({error}).") from None


_TEXT_READERS: dict[str, Callable[[IO[str], Path], Records]] = {
    ".jsonl": _json,
    ".ndjson": _json,
    ".json": _json,
    ".csv": _delimited,
    ".tsv": _delimited,
}
