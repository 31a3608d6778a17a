"""Reads JSON Lines and JSON arrays alike, one row at a time, whatever the file's ending says."""

import json
import re
from collections import Counter
from itertools import accumulate, chain, islice
from pathlib import Path
from typing import IO, Any

from fedloom.errors import InputError
from tasks.data.formats.text_files import open_text
from tasks.data.rows.cells import MAX_ROW_CHARACTERS, ROW_TOO_LONG, Number
from tasks.data.rows.schema import Records, Schema

MAX_NESTING = 100
_CHUNK = 2**20
_MARK = re.compile(r"[^\s,\ufeff]")  # files that were joined keep their byte-order marks
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|([\[{])|([\]}])')
_FIXES = {  # by what stands where the parser stopped
    ("```",): " Remove the lines with ```.",
    ("#", "//", "/*"): " JSON has no comments.",
    ("'", "“", "„"): " JSON has only straight double quotes.",
    ("None", "True", "False"): " Write null, true or false.",
    ("\n", "\t"): " Close the text with a quote, or write a line break as \\n and a tab as \\t.",
    ("}", "]"): " Look for a comma, bracket or value too many or too few before the bracket.",
}


def json_records(path: Path, schema: Schema, notes: list[str]) -> Records:
    with open_text(path, schema.encoding) as file:
        records = _Scanner(file, path).records()
        first = list(islice(records, 2))
        if len(first) == 1 and (key := _wrapped_list(first[0][1], schema)):
            yield from ((f"row {n} of {key!r}", row) for n, row in enumerate(first[0][1][key], 1))
        else:
            yield from chain(first, records)


def _wrapped_list(only: Any, schema: Schema) -> str | None:
    """The key of the rows in a file such as {"version": 2, "data": [...]}."""
    if not isinstance(only, dict) or schema.fits(only):
        return None
    lists = [key for key, v in only.items() if v and isinstance(v, list) and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 else None


class _Scanner:
    """Hands the file to `json` in pieces, so that a large one is never held as text."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._position, self._line, self._place = "", 0, 1, ""
        self._decoder = json.JSONDecoder(
            parse_int=Number, parse_float=Number, object_pairs_hook=self._without_repeats
        )

    def records(self) -> Records:
        in_array, number = False, 0
        while mark := self._next_mark():
            if mark == ("]" if in_array else "["):
                in_array = not in_array
                self._position += 1
                continue
            number += 1
            self._place = f"row {number} on line {self._line}" if in_array else f"line {self._line}"
            yield self._place, self._row(may_wrap=number == 1 and not in_array)
        if in_array:
            raise InputError(f"{self._path}, line {self._line}: the file ends before its last ].")

    def _next_mark(self) -> str:
        """Moves on to the next row or bracket. Empty at the end of the file."""
        while not (mark := _MARK.search(self._text, self._position)):
            self._move_to(len(self._text))
            if not self._read_on():
                return ""
        self._move_to(mark.start())
        return mark[0]

    def _row(self, may_wrap: bool) -> Any:
        while True:
            try:
                row, end = self._decoder.raw_decode(self._text, self._position)
            except RecursionError:
                break
            except json.JSONDecodeError as error:
                if self._read_on():  # the row may only have been cut short
                    continue
                raise self._fault(self._explained(error)) from None
            if end - self._position > MAX_ROW_CHARACTERS and not may_wrap:
                raise self._fault(ROW_TOO_LONG)
            if _is_too_deep(self._text[self._position : end]):
                break
            self._move_to(end)
            return row
        raise self._fault(f"the row is nested more than {MAX_NESTING} levels deep.")

    def _without_repeats(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(named := dict(pairs)) < len(pairs):
            ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
            raise self._fault(f"two columns have the same name: {name[:40]!r}.")
        return named

    def _explained(self, error: json.JSONDecodeError) -> str:
        line = self._line + self._text.count("\n", self._position, error.pos)
        where = f" on line {line}" if line > self._line else ""
        fixes = (fix for found, fix in _FIXES.items() if self._text.startswith(found, error.pos))
        return f"not valid JSON ({error.msg.removesuffix(' at')}{where}).{next(fixes, '')}"

    def _fault(self, cause: str) -> InputError:
        return InputError(f"{self._path}, {self._place}: {cause}")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_on(self) -> bool:
        rest = self._text[self._position :]
        if more := self._file.read(max(_CHUNK, len(rest))):  # doubling keeps a long row linear
            self._text, self._position = rest + more, 0
        return bool(more)


def _is_too_deep(written: str) -> bool:
    if written.count("[") + written.count("{") <= MAX_NESTING:
        return False
    steps = (bool(hit[1]) - bool(hit[2]) for hit in _STRING_OR_BRACKET.finditer(written))
    return max(accumulate(steps)) > MAX_NESTING
