"""Reads JSON Lines and JSON arrays alike, one row at a time, whatever the file's ending says."""

import json
import re
from collections import Counter
from itertools import accumulate, chain, count, islice
from pathlib import Path
from typing import IO, Any

from fedloom.errors import InputError
from tasks.data.formats.text_files import open_text
from tasks.data.limits import MAX_NESTING, MAX_ROW_CHARACTERS, ROW_TOO_LONG
from tasks.data.rows.cells import Number
from tasks.data.rows.schema import Records, Schema

_CHUNK = 2**20
_LOOK_AHEAD = 1000
_LIST_OF_OBJECTS = re.compile(r"\[\s*\{")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")  # files that were joined keep their byte-order marks
_STRING_OR_BRACKET = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|([\[{])|([\]}])')
_TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep."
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
        records = _Scanner(file, path, schema).records()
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


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    named = dict(pairs)
    if len(named) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"two columns have the same name: {name[:40]!r}.")
    return named


class _TooLongError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"{ROW_TOO_LONG} If it holds a list of all the rows, save that by itself.")


class _Scanner:
    def __init__(self, file: IO[str], path: Path, schema: Schema) -> None:
        self._file, self._path, self._schema = file, path, schema
        self._text, self._position, self._line = "", 0, 1
        self._decoder = json.JSONDecoder(
            parse_int=Number, parse_float=Number, object_pairs_hook=_without_repeats
        )

    def records(self) -> Records:
        in_array, number = False, 0
        while mark := self._next_mark():
            if mark == ("]" if in_array else "["):
                in_array = not in_array
                self._position += 1
                continue
            number += 1
            place = f"row {number} on line {self._line}" if in_array else f"line {self._line}"
            if number == 1 and mark == "{" and not in_array:
                yield from self._first_object(place)
            else:
                yield place, self._row(place)
        if in_array:
            raise self._cut_short()

    def _first_object(self, place: str) -> Records:
        try:
            try:
                yield place, self._value()
            except _TooLongError:
                yield from self._rows_within()
        except UnicodeError:
            raise
        except ValueError as error:
            raise self._fault(place, error) from None

    def _rows_within(self) -> Records:
        """Walks an object round all the rows that is too long to be parsed as one value."""
        self._position += 1
        has_rows = False
        while self._next_mark() != "}":
            key = self._value()
            if not isinstance(key, str) or self._next_mark() != ":":
                raise ValueError(f"not valid JSON (no name and colon on line {self._line}).")
            self._position += 1
            if not self._starts_list_of_objects():
                self._value()
            elif has_rows or self._schema.sources([key]):  # two lists, or one long conversation
                raise _TooLongError
            else:
                has_rows = True
                yield from self._listed_rows(key)
        self._position += 1
        if self._next_mark() or not has_rows:
            raise _TooLongError

    def _starts_list_of_objects(self) -> bool:
        self._next_mark()
        while len(self._text) - self._position < _LOOK_AHEAD and self._read_on():
            pass  # this also keeps a number from being cut in two
        return bool(_LIST_OF_OBJECTS.match(self._text, self._position))

    def _listed_rows(self, key: str) -> Records:
        self._position += 1
        for number in count(1):
            if (mark := self._next_mark()) == "]":
                break
            if not mark:
                raise self._cut_short()
            place = f"row {number} of {key!r} on line {self._line}"
            yield place, self._row(place)
        self._position += 1

    def _row(self, place: str) -> Any:
        try:
            return self._value()
        except UnicodeError:  # of the file, and open_text explains it
            raise
        except ValueError as error:
            raise self._fault(place, error) from None

    def _fault(self, place: str, cause: object) -> InputError:
        return InputError(f"{self._path}, {place}: {cause}")

    def _cut_short(self) -> InputError:
        return self._fault(f"line {self._line}", "the file ends before its last ].")

    def _next_mark(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._text, self._position)
            self._move_to(gap.end() if gap else self._position)
            if self._position < len(self._text) or not self._read_on():
                return self._text[self._position : self._position + 1]

    def _value(self) -> Any:
        while True:
            try:
                row, end = self._decoder.raw_decode(self._text, self._position)
                break
            except RecursionError:
                raise ValueError(_TOO_DEEP) from None
            except json.JSONDecodeError as error:
                is_long = len(self._text) - self._position > MAX_ROW_CHARACTERS
                if is_long or not self._read_on():  # else the row may only have been cut short
                    raise self._explain(error, is_long) from None
        written = self._text[self._position : end]
        if len(written) > MAX_ROW_CHARACTERS:
            raise _TooLongError
        if written.count("[") + written.count("{") > MAX_NESTING:
            steps = (bool(hit[1]) - bool(hit[2]) for hit in _STRING_OR_BRACKET.finditer(written))
            if max(accumulate(steps)) > MAX_NESTING:
                raise ValueError(_TOO_DEEP)
        self._move_to(end)
        return row

    def _explain(self, error: json.JSONDecodeError, is_long: bool) -> ValueError:
        is_far = error.pos - self._position > MAX_ROW_CHARACTERS // 2
        if is_long and (is_far or error.msg.startswith("Unterminated string")):
            return _TooLongError()
        line = self._line + self._text.count("\n", self._position, error.pos)
        where = f" on line {line}" if line > self._line else ""
        fixes = (fix for found, fix in _FIXES.items() if self._text.startswith(found, error.pos))
        cause = error.msg.removesuffix(" at")
        return ValueError(f"not valid JSON ({cause}{where}).{next(fixes, '')}")

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_on(self) -> bool:
        rest = self._text[self._position :]
        if more := self._file.read(max(_CHUNK, len(rest))):  # doubling keeps a long row linear
            self._text, self._position = rest + more, 0
        return bool(more)
