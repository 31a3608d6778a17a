"""Splits the lines of a CSV or tab-separated file into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product, tee
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from tasks.data.formats.tables import HEADER_SEARCH_LINES, Line, header_rank, table_records
from tasks.data.formats.text_files import open_text
from tasks.data.rows.cells import MAX_ROW_CHARACTERS, ROW_TOO_LONG, Absent, Unquoted
from tasks.data.rows.schema import Records, Schema

_DELIMITERS = ",;\t|"
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
# From R, Python, databases and spreadsheets. Not "None", which is also a grade of severity.
_NO_VALUE = frozenset(("NA", "<NA>", "NaN", "nan", "NAN", "NULL", "null", "\\N", "#N/A"))
_NEEDS_QUOTES = re.compile(r'[,;\t|"\r\n]|^\s|\s$|^$')
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*\r?\n?', re.IGNORECASE)  # Excel's own first line


def delimited_records(path: Path, schema: Schema, notes: list[str]) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, schema.encoding, newline="") as file:
        first = list(islice(file, HEADER_SEARCH_LINES)) or [""]
        first[0] = first[0].removeprefix("\ufeff")
        delimiters = _DELIMITERS if ".csv" in path.name.lower() else "\t" + _DELIMITERS
        if declared := _DECLARED.fullmatch(first[0]):
            delimiters, first[0] = declared[1], "\n"
        ranks = {
            (delimiter, place): header_rank((place, _split(line, delimiter)), schema)
            for delimiter, (place, line) in product(delimiters, enumerate(first))
        }
        delimiter, place = max(ranks, key=ranks.__getitem__)
        # Then a space follows the delimiter in the rows too.
        spaced = f"{delimiter} " in _QUOTED.sub("", first[place])
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
        if delimiter == "\t" and _has_bare_quotes(path, schema, place):
            notes.append("Each line is a row, and double quotes are read as part of the text.")
            dialect["quoting"] = csv.QUOTE_NONE
        cells = _cells(chain(first, file), path, dialect, first[place])
        yield from table_records(cells, path, schema, notes, delimiter)


def is_table(path: Path, schema: Schema) -> bool:
    """Whether a text file holds rows, and not notes on the other files."""
    with open_text(path, schema.encoding) as file:
        first = [line.removeprefix("\ufeff") for line in islice(file, HEADER_SEARCH_LINES)] or [""]
    headers = (_split(line, delimiter) for line in first for delimiter in _DELIMITERS)
    return "\t" in first[0].strip() or any(map(schema.fits, headers))


def _has_bare_quotes(path: Path, schema: Schema, header_place: int) -> bool:
    """Databases and scripts write tabs without any quoting, and spreadsheets with it.

    Read as quoted, one text that opens a quote would swallow the rows up to the next quote.
    """
    with open_text(path, schema.encoding, newline="") as file:
        lines = islice(file, header_place, None)
        tabs, is_bare = next(lines, "").count("\t"), False
        for line in filter(str.strip, lines):
            if not tabs or line.count("\t") != tabs:
                return False
            if '"' in line and not is_bare:
                cells = line.rstrip("\r\n").split("\t")
                is_bare = any(cell[:1] == '"' and not _QUOTED.fullmatch(cell) for cell in cells)
        return is_bare


def _split(line: str, delimiter: str) -> list[str]:
    # Long enough for any header, and too short for the reader to raise an error.
    start = line[: MAX_ROW_CHARACTERS // 100]
    return next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])


def _cells(
    lines: Iterable[str], path: Path, dialect: dict[str, Any], heading: str
) -> Iterator[Line]:
    parsed, as_written = tee(lines)
    names = _split(heading, dialect["delimiter"])
    quotes_text = _quotes_needlessly(names, _quoted(names, heading, {"skipinitialspace": True}))
    reader = csv.reader(parsed, strict=True, **dialect)
    number = 1
    try:
        for cells in reader:
            written = "".join(islice(as_written, reader.line_num - number + 1))
            if len(written) > MAX_ROW_CHARACTERS:
                raise InputError(f"{path}, line {number}: {ROW_TOO_LONG}")
            if not _NO_VALUE.isdisjoint(cells):
                quoted = _quoted(cells, written, dialect)
                kind = Absent if quotes_text or _quotes_needlessly(cells, quoted) else Unquoted
                pairs = zip(cells, quoted, strict=True)
                cells = [kind(c) if c in _NO_VALUE and not q else c for c, q in pairs]
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        cause = ROW_TOO_LONG if "limit" in str(error) else f"not valid CSV ({error})."
        raise InputError(
            f"{path}, line {number}: {cause} A cell that starts with a double quote must end with "
            "one, and have those within it doubled."
        ) from None


def _quoted(cells: list[str], written: str, dialect: dict[str, Any]) -> list[bool]:
    """Which cells stood in quotes. The csv module does not tell."""
    found, position = [], 0
    for cell in cells:
        while dialect["skipinitialspace"] and written.startswith(" ", position):
            position += 1
        found.append("quoting" not in dialect and written.startswith('"', position))
        position += len(cell) + 1 + (2 + cell.count('"') if found[-1] else 0)
    return found


def _quotes_needlessly(cells: list[str], quoted: list[bool]) -> bool:
    return any(q and not _NEEDS_QUOTES.search(c) for c, q in zip(cells, quoted, strict=True))
