"""Finds the header of a table, below any title, and names the cells of the rows under it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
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
    lines = iter(lines)
    first = _through_filled(lines, HEADER_SEARCH_LINES)
    if not any(map(_is_filled, first)):
        return
    top = max(filter(_is_filled, first), key=lambda line: header_rank(line, schema))
    place, header = first.index(top), _Header(top, path, schema, delimiter)
    for number, _ in header.rows_above(first[:place]):
        reason = f"this stands above the header of {header.place}. Move it below, or remove it."
        yield f"{header.unit} {number}", Unusable(reason)
    if any(map(_is_filled, first[:place])):
        notes.append(f"The header is on {header.place}, and what is above it is a title.")

    blank: list[int] = []  # held back, since those after the last row are no rows
    for line in chain(first[place + 1 :], lines):
        number, cells = line
        if not _is_filled(line):
            is_row = bool(cells) or not delimiter or len(header.names) == 1
            blank += [number] * (is_row and schema.keeps_blank_rows)
        elif (row := header.row(line)) is not None:
            while blank:
                yield f"{header.unit} {blank.pop()}", dict.fromkeys(header.named, "")
            yield f"{header.unit} {number}", row


class _Header:
    def __init__(self, line: Line, path: Path, schema: Schema, delimiter: str | None) -> None:
        self._number, self._path, self._delimiter = line[0], path, delimiter
        self.unit = "line" if delimiter else "row"
        self.place = f"{self.unit} {self._number}"
        self.names = [str(cell) for cell in line[1]]
        keys = [column_key(name) for name in self.names]
        sources = schema.sources(self.names)
        read = [claim for claims in sources.values() for claim in claims]
        for name in read:
            if keys.count(column_key(name)) > 1:
                raise InputError(f"{path}, {self.place}: two columns have the same name: {name!r}.")
        self.named: dict[str, int] = {}
        for index, name in enumerate(self.names):
            if keys[index]:
                self.named[f"{name} (column {index + 1})" if name in self.named else name] = index
        self._indexes, self._keys = set(self.named.values()), set(filter(None, keys))
        self._fits = schema.fits(self.names)
        self._telling = read if len(read) > 1 else list(self.named)  # of a repeated header

    def rows_above(self, lines: list[Line]) -> list[Line]:
        """Sorting a sheet moves its header among the rows. A title does not fill the columns."""

        def is_row(line: Line) -> bool:
            filled = sum(bool(str(cell).strip()) for cell in line[1])
            is_as_long = not self._delimiter or len(line[1]) == len(self.names)
            return is_as_long and filled >= max(2, len(self.named) - 1, len(self._telling))

        return lines if self._fits and all(map(is_row, lines)) else []

    def row(self, line: Line) -> dict[str, Any] | Unusable | None:
        """None for a repeated header."""
        number, cells = line
        if self._delimiter and len(cells) != len(self.names):
            return self._shifted(f"{len(cells)} cells, but the header has {len(self.names)}")
        row = {name: cells[n] if n < len(cells) else "" for name, n in self.named.items()}
        if _is_header_again((row[name] for name in self._telling), self._keys):
            if all(
                _as_header(row[n]) == column_key(self.names[self.named[n]]) for n in self._telling
            ):
                return None
            raise InputError(
                f"{self._path}, {self.unit} {number}: the header of {self.place} comes again in "
                "another order. Give all the rows one order of columns."
            )
        if len(cells) == len(self.named) == len(self.names):
            return row
        unnamed = {n: c for n, c in enumerate(cells) if n not in self._indexes and str(c).strip()}
        if self._delimiter and max(unnamed, default=0) > max(self._indexes, default=0):
            return self._shifted("a cell stands to the right of the last header")
        return row | {f"(column {n + 1})": cell for n, cell in unnamed.items()}

    def _shifted(self, sign: str) -> Unusable:
        return Unusable(
            f"{sign}. Give each column a header, put text that contains {self._delimiter!r} or a "
            "line break in double quotes, and remove any line that is not a row."
        )


def _is_filled(line: Line) -> bool:
    return any(map(str.strip, map(str, line[1])))


def _through_filled(lines: Iterator[Line], count: int) -> list[Line]:
    taken = []
    for line in lines:
        taken.append(line)
        count -= _is_filled(line)
        if not count:
            break
    return taken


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
