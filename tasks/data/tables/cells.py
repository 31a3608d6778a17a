"""A source's cells as text, a column at a time."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow import parquet

from fedloom.errors import InputError
from tasks.data.formats.files import file_format
from tasks.data.formats.text_files import open_text
from tasks.data.rows.cells import Number, Unusable, as_text
from tasks.data.rows.problems import ReadLog
from tasks.data.rows.schema import Records, Schema, column_key

LARGE_FILE = 2**20  # bytes, from which Arrow's reader is worth trying
_BATCH_ROWS = 5000
_AS_IF_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}\.\d{3}")


@dataclass(frozen=True)
class Cells:
    table: pa.Table  # under the source's own headers; an empty cell may be null
    place: Callable[[int], str]  # of a row, for an error


def plain_cells(path: Path, schema: Schema) -> Cells | None:
    """Of a large file that has a header, rows and nothing else. Any other is read by the record."""
    if not (path.is_absolute() and path.is_file() and path.stat().st_size >= LARGE_FILE):
        return None
    read = {".csv": _plain_csv, ".parquet": _plain_parquet}.get(file_format(path) or "")
    try:
        table = read(path, schema) if read else None
    except (OSError, pa.ArrowException):
        return None
    keys = [] if table is None else list(map(column_key, table.column_names))
    is_plain = len(set(keys)) == len(keys) and ("split" not in keys or schema.has_other_split)
    if table is None or not (is_plain and schema.fits(table.column_names)):
        return None
    return Cells(table, lambda row: f"data row {row + 1}")


def record_cells(records: Records, source: str, schema: Schema, log: ReadLog) -> Cells:
    """A cell that is no value makes a bad row only if its column is read."""
    places: list[str] = []

    def texts() -> Iterable[dict[str, str]]:
        for place, record in records:
            try:
                yield _texts(record, schema)
                places.append(place)
            except ValueError as error:
                log.refuse(source, place, error)

    rows = iter(texts())
    batches = [_as_table(batch) for batch in iter(lambda: list(islice(rows, _BATCH_ROWS)), [])]
    table = pa.concat_tables(batches or [pa.table({})], promote_options="default")
    return Cells(table, places.__getitem__)


def own_column(cells: Cells, name: str, schema: Schema, source: str) -> pa.Array:
    """The task's column of that name. An optional one that is absent is empty."""
    match schema.sources(cells.table.column_names).get(name, []):
        case []:
            return pa.nulls(len(cells.table), pa.string())
        case [header]:
            return cells.table[header].combine_chunks()
        case headers:
            raise InputError(f"{source}: two columns have the same name: {headers[0]!r}.")


def _as_table(rows: Sequence[dict[str, str]]) -> pa.Table:
    headers = dict.fromkeys(header for row in rows for header in row)
    return pa.table({h: pa.array([row.get(h) or None for row in rows], "string") for h in headers})


def _texts(record: Any, schema: Schema) -> dict[str, str]:
    if not isinstance(record, dict):
        is_known = isinstance(record, Unusable)
        raise ValueError(record.reason if is_known else "a row must be an object with columns.")
    found = {}
    for header, cell in record.items():
        try:
            found[header] = cell if type(cell) is str and cell.isascii() else _text(cell, header)
        except ValueError:
            if any(header in claims for claims in schema.sources(record).values()):
                raise
    return found


def _text(cell: Any, header: str) -> str:
    if isinstance(cell, Unusable) and "#N/A" in cell.reason:
        return ""
    text = as_text(cell, header)
    is_stored_number = isinstance(cell, float | Number)  # whose point cannot part thousands
    return f"{text}0" if is_stored_number and _AS_IF_THOUSANDS.fullmatch(text) else text


def _plain_csv(path: Path, schema: Schema) -> pa.Table | None:
    with open_text(path, schema.encoding, newline="") as file:
        line, encoding = file.readline(), str(getattr(file, "encoding", ""))
    delimiter = max(",;\t|", key=line.count)
    if delimiter not in ",;" or f'{delimiter} "' in line or not encoding.startswith("utf-8"):
        return None
    written = next(csv.reader([line], delimiter=delimiter), [])
    names = [name if name.strip() else f"(column {n})" for n, name in enumerate(written, 1)]
    table = pyarrow.csv.read_csv(
        path,
        pyarrow.csv.ReadOptions(column_names=names, skip_rows=1, block_size=2**24),
        pyarrow.csv.ParseOptions(delimiter=delimiter),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()),
            null_values=["", "NA"],
            strings_can_be_null=True,
        ),
    )
    has_blank_row = pc.any(reduce(pc.and_, map(pc.is_null, table.columns))).as_py()
    has_header_again = pc.any(pc.equal(table.columns[-1], written[-1])).as_py()
    return None if has_blank_row or has_header_again else table


def _plain_parquet(path: Path, schema: Schema) -> pa.Table | None:
    table = parquet.ParquetFile(path).read()
    if b"huggingface" in (table.schema.metadata or {}):  # whose numbers may stand for names
        return None
    as_text = (column if _is_number(column.type) else column.cast("string") for column in table)
    return pa.table(list(as_text), table.column_names)


def _is_number(stored: pa.DataType) -> bool:
    return bool(pa.types.is_integer(stored) or pa.types.is_floating(stored))
