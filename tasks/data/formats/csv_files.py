"""Splits the lines of a CSV or tab-separated file into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from fedloom.errors import InputError
from tasks.data.formats.tables import HEADER_SEARCH_LINES, Line, header_rank, table_records
from tasks.data.formats.text_files import open_text
from tasks.data.limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from tasks.data.rows.cells import Absent, Unquoted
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
        lines = _bounded_lines(file, path)
        first = list(islice(lines, HEADER_SEARCH_LINES))
        delimiters = _DELIMITERS if ".csv" in path.name.lower() else "\t" + _DELIMITERS
        if first and (declared := _DECLARED.fullmatch(first[0])):
            delimiters, first[0] = declared[1], "\n"
        delimiter, place = _find_delimiter(first, delimiters, schema)
        heading = first[place] if first else ""
        # Then a space follows the delimiter in the rows too.
        spaced = f"{delimiter} " in _QUOTED.sub("", heading)
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
        if delimiter == "\t" and _has_bare_quotes(path, schema, place):
            notes.append("Each line is a row, and double quotes are read as part of the text.")
            dialect["quoting"] = csv.QUOTE_NONE
        cells = _cells(chain(first, lines), path, dialect, heading)
        yield from table_records(cells, path, schema, notes, delimiter)


def has_header(path: Path, schema: Schema) -> bool:
    """Whether a text file is a table of the task's rows."""
    with open_text(path, schema.encoding) as file:
        first = list(islice(_bounded_lines(file, path), HEADER_SEARCH_LINES))
    return any(schema.fits(_split(line, delimiter)) for line in first for delimiter in _DELIMITERS)


def _has_bare_quotes(path: Path, schema: Schema, header_place: int) -> bool:
    """Databases and scripts write tabs without any quoting, and spreadsheets with it.

    Read as quoted, one text that opens a quote would swallow the rows up to the next quote.
    """
    with open_text(path, schema.encoding, newline="") as file:
        lines = islice(_bounded_lines(file, path), header_place, None)
        tabs, is_bare = next(lines, "").count("\t"), False
        for line in filter(str.strip, lines):
            if not tabs or line.count("\t") != tabs:
                return False
            if '"' in line and not is_bare:
                cells = line.rstrip("\r\n").split("\t")
                is_bare = any(cell[:1] == '"' and not _QUOTED.fullmatch(cell) for cell in cells)
        return is_bare


def _find_delimiter(first: list[str], delimiters: str, schema: Schema) -> tuple[str, int]:
    """The one that gives the best header, and that header's place."""

    def rank(choice: tuple[str, int]) -> tuple[int, ...]:
        delimiter, index = choice
        return header_rank((index, _split(first[index], delimiter)), schema)

    if not first:
        return delimiters[0], 0
    return max(((d, i) for d in delimiters for i in range(len(first))), key=rank)


def _split(line: str, delimiter: str) -> list[str]:
    # Long enough for any header, and too short for the reader to raise an error.
    start = line[: MAX_ROW_CHARACTERS // 100]
    return next(csv.reader([start], delimiter=delimiter, skipinitialspace=True), [])


def _bounded_lines(file: IO[str], path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: {ROW_TOO_LONG}")
        yield line


def _cells(
    lines: Iterable[str], path: Path, dialect: dict[str, Any], heading: str
) -> Iterator[Line]:
    written: list[str] = []  # the lines of the row that the reader is at

    def noted() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line

    names = _split(heading, dialect["delimiter"])
    quotes_text = _quotes_needlessly(names, _quoted(names, heading, {"skipinitialspace": True}))
    reader = csv.reader(noted(), strict=True, **dialect)
    number = 1
    try:
        for cells in reader:
            if not _NO_VALUE.isdisjoint(cells):
                quoted = _quoted(cells, "".join(written), dialect)
                kind = Absent if quotes_text or _quotes_needlessly(cells, quoted) else Unquoted
                pairs = zip(cells, quoted, strict=True)
                cells = [kind(c) if c in _NO_VALUE and not q else c for c, q in pairs]
            written.clear()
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
