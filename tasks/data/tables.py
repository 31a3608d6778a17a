"""Finds the header of a table, below any title, and names the cells of the rows under it."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from fedloom.errors import InputError
from tasks.data.layout import Layout, Records, column_key
from tasks.data.limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from tasks.data.text_files import open_text

Line = tuple[int, Sequence[Any]]  # its number in the file, and its cells

HEADER_SEARCH_LINES = 50
_LONGEST_NAME = 500
_DELIMITERS = ",;\t|"
_QUOTED = re.compile(r'"(?:[^"]++|"")*+"')
_DECLARED = re.compile(r'"?sep=(.)"?[,;\t ]*\r?\n?', re.IGNORECASE)  # Excel's own first line


def header_rank(line: Line, layout: Layout) -> tuple[int, ...]:
    """The first line with the needed columns wins. Else the likeliest does, for the message."""
    number, cells = line
    names = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    if layout.fits(names):
        return 1, -number, len(names)
    return 0, len(layout.sources(names)), len(names), -number


def table_records(
    lines: Iterable[Line], path: Path, layout: Layout, notes: list[str], delimiter: str | None
) -> Records:
    """With a delimiter, each row must have the header's length: a stray one would shift it."""
    filled = (line for line in lines if any(str(cell).strip() for cell in line[1]))
    first = list(islice(filled, HEADER_SEARCH_LINES))
    if not first:
        return
    place = first.index(max(first, key=lambda line: header_rank(line, layout)))
    unit = "line" if delimiter else "row"
    header_number, header = first[place][0], [str(cell) for cell in first[place][1]]
    keys = [column_key(name) for name in header]
    named = {index: header[index] for index, key in enumerate(keys) if key}
    read = [claim for claims in layout.sources(header).values() for claim in claims]
    for name in read:
        if keys.count(column_key(name)) > 1:
            raise InputError(
                f"{path}, {unit} {header_number}: two columns have the same name: {name!r}."
            )
    telling = read if len(read) > 1 else list(named.values())  # of a repeated header
    header_keys = set(filter(None, keys))
    if place:
        notes.append(f"The header is on {unit} {header_number}, and what is above it is not read.")

    last = max(named, default=0)
    repeats, overhangs = [], []
    for number, cells in chain(first[place + 1 :], filled):
        if delimiter and len(cells) != len(header):
            raise InputError(
                f"{path}, line {number}: {len(cells)} cells, but the header on line "
                f"{header_number} has {len(header)}. Put text that contains {delimiter!r} or a "
                "line break in double quotes, and remove any line that is not a row."
            )
        row = {name: cells[index] if index < len(cells) else "" for index, name in named.items()}
        if _is_header_again((row[name] for name in telling), header_keys):
            if any(_as_header(row[name]) != column_key(name) for name in telling):
                raise InputError(
                    f"{path}, {unit} {number}: the header of {unit} {header_number} comes again in "
                    "another order. Give all the rows one order of columns."
                )
            repeats.append(number)
            continue
        if any(str(cell).strip() for cell in cells[last + 1 :]):
            overhangs.append(number)
        yield f"{unit} {number}", row
    for numbers, what in ((repeats, "repeated headers"), (overhangs, "cells without a header")):
        if numbers:
            notes.append(f"{len(numbers):,} {what} are not read, first on {unit} {numbers[0]}.")


def delimited_records(path: Path, layout: Layout, notes: list[str]) -> Records:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path, notes, newline="") as file:
        lines = _bounded_lines(file, path)
        first = list(islice(lines, HEADER_SEARCH_LINES))
        delimiters = _DELIMITERS if ".csv" in path.name.lower() else "\t" + _DELIMITERS
        if first and (declared := _DECLARED.fullmatch(first[0])):
            delimiters, first[0] = declared[1], "\n"
        delimiter, place = _find_delimiter(first, delimiters, layout)
        heading = first[place] if first else ""
        # Then a space follows the delimiter in the rows too.
        spaced = f"{delimiter} " in _QUOTED.sub("", heading)
        dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced}
        if delimiter == "\t" and _has_bare_quotes(path, place):
            notes.append("Each line is a row, and double quotes are read as part of the text.")
            dialect["quoting"] = csv.QUOTE_NONE
        cells = _cells(chain(first, lines), path, dialect)
        yield from table_records(cells, path, layout, notes, delimiter)


def has_header(path: Path, layout: Layout) -> bool:
    """Whether a text file is a table of the task's rows."""
    with open_text(path, []) as file:
        first = list(islice(_bounded_lines(file, path), HEADER_SEARCH_LINES))
    return any(layout.fits(_split(line, delimiter)) for line in first for delimiter in _DELIMITERS)


def _has_bare_quotes(path: Path, header_place: int) -> bool:
    """Databases and scripts write tabs without any quoting, and spreadsheets with it.

    Read as quoted, one text that opens a quote would swallow the rows up to the next quote.
    """
    with open_text(path, [], newline="") as file:
        lines = islice(_bounded_lines(file, path), header_place, None)
        tabs, is_bare = next(lines, "").count("\t"), False
        for line in filter(str.strip, lines):
            if not tabs or line.count("\t") != tabs:
                return False
            if '"' in line and not is_bare:
                cells = line.rstrip("\r\n").split("\t")
                is_bare = any(cell[:1] == '"' and not _QUOTED.fullmatch(cell) for cell in cells)
        return is_bare


def _is_header_again(cells: Iterable[Any], keys: set[str]) -> bool:
    """Files that were joined end to end keep their headers."""
    found = set()
    for key in map(_as_header, cells):
        if key not in keys or key in found:
            return False
        found.add(key)
    return len(found) > 1


def _as_header(cell: Any) -> str:
    """After a joined file's byte-order mark, quotes are read as part of the cell."""
    is_name = isinstance(cell, str) and len(cell) <= _LONGEST_NAME
    return column_key(cell).strip('"') if is_name else ""


def _find_delimiter(first: list[str], delimiters: str, layout: Layout) -> tuple[str, int]:
    """The one that gives the best header, and that header's place."""

    def rank(choice: tuple[str, int]) -> tuple[int, ...]:
        delimiter, index = choice
        return header_rank((index, _split(first[index], delimiter)), layout)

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


def _cells(lines: Iterable[str], path: Path, dialect: dict[str, Any]) -> Iterator[Line]:
    reader = csv.reader(lines, strict=True, **dialect)
    number = 1
    try:
        for cells in reader:
            yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        cause = ROW_TOO_LONG if "limit" in str(error) else f"not valid CSV ({error})."
        raise InputError(
            f"{path}, line {number}: {cause} A cell that starts with a double quote must end with "
            "one, and have those within it doubled."
        ) from None
