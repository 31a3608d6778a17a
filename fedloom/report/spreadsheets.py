"""Tables for a spreadsheet, in which users' text stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fedloom.errors import InputError

Record = Mapping[str, Any]

# In much of Europe, a spreadsheet starts a new cell at every semicolon.
_FORMULA_START = re.compile(r'(?:^|(?<=;))(?=[ "]*[-=+@\t\r＝＋－＠])')
_PLAIN_NUMBER = re.compile(r"-\d+([.,]\d+)?")
_MAX_CELL = 32_767  # characters, beyond which openpyxl would cut a text without a word
_MAX_WHOLE_NUMBER = 10**15  # a workbook would round a longer id
_MAX_ROWS = 2**20 - 1


def as_csv(first_columns: Sequence[str], rows: Sequence[Record]) -> str:
    columns = _columns(first_columns, rows)
    text = io.StringIO()
    writer = csv.writer(text)  # with CRLF between rows, or a CR within a cell would get no quotes
    writer.writerow(map(_inert, columns))
    writer.writerows([_inert(row.get(column)) for column in columns] for row in rows)
    return text.getvalue()


def as_workbook(first_columns: Sequence[str], rows: Sequence[Record]) -> bytes:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE

    if len(rows) > _MAX_ROWS:
        raise InputError(f"A workbook cannot hold {len(rows):,} rows. Write a .csv file.")
    columns, book = _columns(first_columns, rows), Workbook()
    sheet = book.worksheets[0]
    for number, row in enumerate([dict(zip(columns, columns, strict=True)), *rows], start=1):
        for place, column in enumerate(columns, start=1):
            value = row.get(column)
            if isinstance(value, int) and abs(value) >= _MAX_WHOLE_NUMBER:
                value = str(value)
            if not isinstance(value, str):
                sheet.cell(number, place, value)
            elif len(value) > _MAX_CELL or ILLEGAL_CHARACTERS_RE.search(value):
                raise InputError(
                    f"A workbook cannot hold {column!r} of row {number - 1}, which is too long or "
                    "has a control character. Write a .csv or .jsonl file."
                )
            elif value:
                sheet.cell(number, place, value).data_type = "s"  # even if it begins with =
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()


def _columns(first: Sequence[str], rows: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys([*first, *(key for row in rows for key in row)]))


def _inert(value: object) -> object:
    """A spreadsheet would run such text as a formula. After an apostrophe it stays text."""
    if isinstance(value, str) and not _PLAIN_NUMBER.fullmatch(value):
        return _FORMULA_START.sub("'", value)
    return value
