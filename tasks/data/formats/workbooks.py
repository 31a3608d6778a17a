"""Reads the one sheet of an Excel workbook that holds the rows."""

import re
import warnings
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from openpyxl import load_workbook
from openpyxl.utils import column_index_from_string

from fedloom.errors import InputError, first_line
from tasks.data.formats.tables import HEADER_SEARCH_LINES, Line, header_rank, table_records
from tasks.data.rows.cells import Number, Unusable
from tasks.data.rows.schema import Records, Schema

MAX_WORKBOOK_BYTES = 2_000_000_000  # unpacked
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")
_SHOWN_DIGITS = re.compile(r"(0+)(?:\.(0+))?(%?)")  # a number format such as 000, 0.00 or 0%
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+)(\d+):[A-Z]+(\d+)["']""")
_CHUNK = 2**20
_NO_RESULT = Unusable(
    "is a formula without a result. Open the workbook in a spreadsheet program, and save it. If "
    "it is text that starts with =, write the cell as text, or the rows as CSV."
)


def workbook_records(path: Path, schema: Schema, notes: list[str]) -> Records:
    # openpyxl warns of each feature that it would lose by saving, which we never do.
    warnings.filterwarnings("ignore", category=UserWarning, module="openpyxl")
    try:
        with ZipFile(path) as archive:
            if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
                raise InputError(
                    f"{path} unpacks to more than {MAX_WORKBOOK_BYTES:,} bytes. Save it as CSV."
                )
        with closing(load_workbook(path, read_only=True)) as book:
            sheet = _sheet_with_rows(book, path, schema, notes)
            lines = _with_merged_cells(_lines(sheet, path), sheet)
            yield from table_records(lines, path, schema, notes, delimiter=None)
    except (InputError, MemoryError):
        raise
    except Exception as error:  # those of zipfile, of the XML parser and of openpyxl
        raise InputError(
            f"Cannot read {path} as a workbook ({first_line(error)}). Save it as .xlsx, without a "
            "password."
        ) from error


def _sheet_with_rows(book: Any, path: Path, schema: Schema, notes: list[str]) -> Any:
    def rank(sheet: Any) -> tuple[int, ...]:
        first = islice(_lines(sheet, path), HEADER_SEARCH_LINES)
        return max((header_rank(line, schema) for line in first), default=(0,))

    ranks = {sheet: rank(sheet) for sheet in book.worksheets if sheet.sheet_state == "visible"}
    fitting = [repr(sheet.title) for sheet, rank in ranks.items() if rank[0]]
    if len(fitting) > 1:
        raise InputError(
            f"{path}: the sheets {' and '.join(fitting)} all have the needed columns. Put the rows "
            "on one sheet, or hide the others."
        )
    chosen = max(ranks, key=ranks.__getitem__)
    if len(book.worksheets) > 1:
        notes.append(f"Only the sheet {chosen.title!r} is read.")
    return chosen


def _lines(sheet: Any, path: Path) -> Iterator[Line]:
    """openpyxl gives either formulas or their results, and an absent result looks empty."""
    results = enumerate(_results(path, sheet.title), start=1)  # read only up to the last formula
    for number, cells in enumerate(_rows(sheet), start=1):
        saved = list(cells)
        if any(cell.data_type == "f" for cell in cells):
            saved = next(line for other, line in results if other == number)
        pairs = zip(cells, saved, strict=True)
        yield number, [result if cell.data_type == "f" else _shown(cell) for cell, result in pairs]


def _results(path: Path, title: str) -> Iterator[list[Any]]:
    with ZipFile(path) as archive:
        parts = (archive.read(name) for name in archive.namelist() if name.endswith("workbook.xml"))
        # XlsxWriter, and so pandas, saves 0 for each formula and asks for them to be calculated.
        absent = (None, 0) if any(b'fullCalcOnLoad="1"' in part for part in parts) else (None,)
    with closing(load_workbook(path, read_only=True, data_only=True)) as book:
        for cells in _rows(book[title]):
            yield [
                _NO_RESULT if cell.data_type == "n" and cell.value in absent else _shown(cell)
                for cell in cells
            ]


def _with_merged_cells(lines: Iterator[Line], sheet: Any) -> Iterator[Line]:
    """A patient's id that spans three rows is stored in the first alone, and holds for all."""
    starting = _merged_ranges(sheet)
    spanning: dict[int, tuple[int, Any]] = {}  # by column: the last row, and the value
    for number, cells in lines:
        spanning = {column: held for column, held in spanning.items() if held[0] >= number}
        if spanning and any(cell != "" for cell in cells):  # else the whole row is merged
            cells = [*cells, *[""] * (max(spanning) + 1 - len(cells))]
            for column, (_, value) in spanning.items():
                cells[column] = value
        for column, last in starting.get(number, {}).items():
            spanning[column] = last, cells[column] if column < len(cells) else ""
        yield number, cells


def _merged_ranges(sheet: Any) -> dict[int, dict[int, int]]:
    """The last row of each, by its first row and its column.

    openpyxl tells of them only if it holds the whole workbook in memory.
    """
    ranges: dict[int, dict[int, int]] = {}
    with sheet._get_source() as source:
        text = b""
        while chunk := source.read(_CHUNK):
            text = text[-100:] + chunk  # a tag may lie across two chunks
            for column, first, last in _MERGED.findall(text) if b"mergeCell" in text else ():
                index = column_index_from_string(column.decode()) - 1
                ranges.setdefault(int(first), {})[index] = int(last)
    return ranges


def _rows(sheet: Any) -> Any:
    sheet.reset_dimensions()  # some programs write a wrong size, and rows beyond it would be lost
    return sheet.iter_rows()


def _shown(cell: Any) -> Any:
    value = cell.value
    if value is None:
        return ""
    if cell.data_type == "e":
        return Unusable(f"holds the error {value}. Correct the cell.")
    if isinstance(value, str):
        return _ESCAPED_CONTROL.sub(lambda hit: chr(int(hit[1], 16)), value)
    if isinstance(value, datetime) and value.time() == time():
        return value.date()
    if cell.data_type == "n":
        return Number(_number(value, cell.number_format))
    return value


def _number(value: float, number_format: str) -> str:
    """With the zeros and the percent sign that the sheet shows, but never rounded as it is."""
    shown = _SHOWN_DIGITS.fullmatch(number_format)
    digits, decimals, percent = shown.groups("") if shown else ("", "", "")
    value = value * 100 if percent else value
    text = str(value) if isinstance(value, int) else f"{value:.15g}"  # Excel's precision
    if "e" in text:
        return text + percent
    whole, _, fraction = text.partition(".")
    fraction = fraction.ljust(len(decimals), "0")
    return whole.zfill(len(digits)) + (f".{fraction}" if fraction else "") + percent
