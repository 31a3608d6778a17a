"""Reads a CoNLL file: a token and its tag on each line, and an empty line after each sentence."""

import hashlib
import json
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from tasks.data.formats.text_files import open_text
from tasks.data.rows.entities import split_tag
from tasks.data.rows.schema import Records, Schema

_NEW_DOCUMENT = "-DOCSTART-"


def conll_records(path: Path, schema: Schema, notes: list[str]) -> Records:
    """The sentences of a marked document are one group."""
    document: list[tuple[str, dict[str, Any]]] | None = None
    for place, lines in _blocks(path, schema):
        if lines[0][0] == _NEW_DOCUMENT:
            yield from _as_group(document or [])
            document, lines = [], lines[1:]
        if lines and document is None:
            yield place, _sentence(lines)
        elif lines and document is not None:
            document.append((place, _sentence(lines)))
    yield from _as_group(document or [])


def _blocks(path: Path, schema: Schema) -> Iterator[tuple[str, list[list[str]]]]:
    with open_text(path, schema.encoding) as file:
        lines = ((number, line.removeprefix("\ufeff")) for number, line in enumerate(file, start=1))
        for is_filled, block in groupby(lines, key=lambda line: bool(line[1].strip())):
            if is_filled and (kept := [(n, line) for n, line in block if not _is_note(line)]):
                yield f"line {kept[0][0]}", [_fields(line) for _, line in kept]


def _sentence(lines: list[list[str]]) -> Any:
    """The token is a line's first field, or else follows its number, and the tag is its last."""
    counted = [[str(number) for number in range(first, first + len(lines))] for first in (0, 1)]
    if (
        min(map(len, lines)) > 2
        and [fields[0] for fields in lines] in counted
        and (lines[1:] or len(lines[0]) == 3)
    ):
        lines = [fields[1:] for fields in lines]
    return {"tokens": [one[0] for one in lines], "tags": [one[-1] for one in lines if one[1:]]}


def _as_group(document: list[tuple[str, dict[str, Any]]]) -> Records:
    """Named by its text, so that added documents move no others."""
    text = json.dumps([sentence["tokens"] for _, sentence in document])
    group = {"group": hashlib.sha256(text.encode()).hexdigest()[:16]}
    return ((place, sentence | group) for place, sentence in document)


def _fields(line: str) -> list[str]:
    return [field.strip() for field in line.strip().split("\t" if "\t" in line.strip() else None)]


def _is_note(line: str) -> bool:
    """Unless the token is a hash."""
    return line.startswith("#") and (" = " in line or not is_tag(_fields(line)[-1]))


def is_tag(field: str) -> bool:
    try:
        return field == "O" or bool(split_tag(field))
    except ValueError:
        return False


def is_conll(path: Path, schema: Schema) -> bool:
    """For a .txt or .tsv file, which could also be a table with a header."""
    with open_text(path, schema.encoding) as file:
        first = next((line for line in file if line.strip() and not _is_note(line)), "")
    return bool(first) and (first.startswith(_NEW_DOCUMENT) or is_tag(_fields(first)[-1]))
