"""Finds the header of a table, below any title, and names the cells of the rows under it."""

from collections.abc import Iterable, Sequence
from itertools import islice, takewhile, tee
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from tasks.data.rows.cells import Unusable
from tasks.data.rows.schema import Records, Schema, column_key

Line = tuple[int, Sequence[Any]]  # its number in the file, and its cells

HEADER_SEARCH_LINES = 50
_LONGEST_NAME = 500


def header_rank(line: Line, schema: Schema) -> tuple[int, ...]:
    """The first line with the needed columns wins. Else the likeliest does, for the message."""
    number, cells = line
    names = [cell for cell in cells if isinstance(cell, str) and cell.strip()]
    if schema.fits(names):
        return 1, -number, len(names)
    return 0, len(schema.sources(names)), len(names), -number


def table_records(
    lines: Iterable[Line], path: Path, schema: Schema, notes: list[str], delimiter: str | None
) -> Records:
    lines, ahead = tee(lines)
    first = list(islice(filter(_is_filled, ahead), HEADER_SEARCH_LINES))
    del ahead  # or every further line would be kept for it
    if not first:
        return
    top = max(first, key=lambda line: header_rank(line, schema))
    header = _Header(top, path, schema, delimiter)
    above = list(takewhile(lambda line: line is not top, lines))
    # Sorting a sheet moves its header among the rows.
    if schema.fits(header.names) and all(header.is_filled_by(cells) for _, cells in above):
        reason = f"this stands above the header of {header.place}. Move it below, or remove it."
        yield from ((f"{header.unit} {number}", Unusable(reason)) for number, _ in above)
    if top is not first[0]:
        notes.append(f"The header is on {header.place}, and what is above it is a title.")

    blank: list[str] = []  # held back, since those after the last row are no rows
    for number, cells in lines:
        place = f"{header.unit} {number}"
        if not _is_filled((number, cells)):
            if schema.keeps_blank_rows and (cells or not delimiter or len(header.names) == 1):
                blank.append(place)
        elif (row := header.row(place, cells)) is not None:
            while blank:
                yield blank.pop(), dict.fromkeys(header.named, "")
            yield place, row


class _Header:
    def __init__(self, line: Line, path: Path, schema: Schema, delimiter: str | None) -> None:
        self._path, self._delimiter = path, delimiter
        self.unit = "line" if delimiter else "row"
        self.place = f"{self.unit} {line[0]}"
        self.names = [str(cell) for cell in line[1]]
        self._keys = [column_key(name) for name in self.names]
        read = [claim for claims in schema.sources(self.names).values() for claim in claims]
        if twice := [name for name in read if self._keys.count(column_key(name)) > 1]:
            raise InputError(f"{path}, {self.place}: two columns have the same name: {twice[0]!r}.")
        self.named: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if self._keys[index]:
                self.named[f"{name} (column {index + 1})" if name in self.named else name] = index
        self._indexes = set(self.named.values())
        # The columns that tell a repeated header from a row.
        self._telling = [self.named[name] for name in (read if len(read) > 1 else self.named)]

    def is_filled_by(self, cells: Sequence[Any]) -> bool:
        """A row fills the columns, and a title does not."""
        filled = sum(bool(str(cell).strip()) for cell in cells)
        is_as_long = not self._delimiter or len(cells) == len(self.names)
        return is_as_long and filled >= max(2, len(self.named) - 1, len(self._telling))

    def row(self, place: str, cells: Sequence[Any]) -> dict[str, Any] | Unusable | None:
        """None for a repeated header."""
        if self._delimiter and len(cells) != len(self.names):
            return self._shifted(f"{len(cells)} cells, but the header has {len(self.names)}")
        cells = [*cells, *[""] * (len(self.names) - len(cells))]
        if self._comes_again(place, cells):
            return None
        row = {name: cells[index] for name, index in self.named.items()}
        if len(cells) == len(row):
            return row
        unnamed = {n: c for n, c in enumerate(cells) if n not in self._indexes and str(c).strip()}
        if self._delimiter and max(unnamed, default=0) > max(self._indexes, default=0):
            return self._shifted("a cell stands to the right of the last header")
        return row | {f"(column {n + 1})": cell for n, cell in unnamed.items()}

    def _comes_again(self, place: str, cells: Sequence[Any]) -> bool:
        """Files that were joined end to end keep their headers."""
        found: list[str] = []
        for index in self._telling:
            cell = cells[index]
            is_name = isinstance(cell, str) and len(cell) <= _LONGEST_NAME
            # After a joined file's byte-order mark, quotes are read as part of the cell.
            key = column_key(cell).strip('"') if is_name else ""
            if not key or key not in self._keys or key in found:
                return False
            found.append(key)
        if len(found) > 1 and found != [self._keys[index] for index in self._telling]:
            raise InputError(
                f"{self._path}, {place}: the header of {self.place} comes again in another order. "
                "Give all the rows one order of columns."
            )
        return len(found) > 1

    def _shifted(self, sign: str) -> Unusable:
        return Unusable(
            f"{sign}. Give each column a header, put text that contains {self._delimiter!r} or a "
            "line break in double quotes, and remove any line that is not a row."
        )


def _is_filled(line: Line) -> bool:
    return any(map(str.strip, map(str, line[1])))
