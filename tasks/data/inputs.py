"""Reads a file to predict from. Every row comes back, with all of its own columns."""

import logging
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from tasks.columns import Columns
from tasks.data.folders.parts import Part
from tasks.data.reading import checked_row, records_of
from tasks.data.rows.cells import Number, Unusable, is_filled
from tasks.data.rows.problems import BlankError
from tasks.data.rows.schema import Notation, Records, Schema
from tasks.data.tables.reading import input_rows

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class InputRow:
    cells: dict[str, Any]  # under the file's headers, as JSON can hold them, and without images
    row: dict[str, Any] | None  # what the model takes; None if a column that it needs is blank


def read_inputs(
    source: str,
    columns: Columns,
    encoding: str | None = None,
    warn: Callable[[str], None] | None = None,
    notation: Notation | None = None,
) -> list[InputRow]:
    schema = Schema(columns, encoding, keeps_blank_rows=True, notation=notation)
    notes: list[str] = []
    inputs, headers = [], dict[str, Any]()
    for record, row in _with_rows(records_of(Part(source), schema, notes), source, schema):
        headers |= record
        cells = {name: _plain(cell) for name, cell in record.items() if not isinstance(cell, bytes)}
        inputs.append(InputRow(cells, row))
    if not inputs:
        raise InputError(f"{source} has no rows.")
    if schema.lacking(headers) or schema.unfound(headers):
        raise InputError(f"{source}: {schema.missing(headers)}")
    for note in notes:
        (warn or _log.warning)(f"{source}: {note}")
    return inputs


def _with_rows(records: Records, source: str, schema: Schema) -> Iterator[tuple[Any, Any]]:
    if schema.columns.is_table:
        held = list(records)
        yield from zip(
            (one for _, one in held), input_rows(iter(held), source, schema), strict=True
        )
        return
    for place, record in records:
        try:
            yield record, checked_row(record, schema, Path(source).parent)
        except BlankError:
            yield record, None
        except ValueError as error:
            raise InputError(f"{source}, {place}: {error}") from None


def _plain(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {key: _plain(part) for key, part in cell.items() if not isinstance(part, bytes)}
    if isinstance(cell, list | tuple):
        return [_plain(part) for part in cell]
    if isinstance(cell, Number):
        for kind in (int, float):
            with suppress(ValueError):
                if str(number := kind(cell)) == cell:  # else 007 or 1.50 would lose its zeros
                    return number
    if isinstance(cell, Unusable | bytes) or (isinstance(cell, float) and not is_filled(cell)):
        return None
    return cell if cell is None or isinstance(cell, bool | int | float) else str(cell)
