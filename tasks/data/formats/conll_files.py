"""Reads a CoNLL file: a token and its tag on each line, and an empty line after each sentence."""

import hashlib
from itertools import groupby
from pathlib import Path

from tasks.data.formats.text_files import open_text
from tasks.data.rows.entities import split_tag
from tasks.data.rows.schema import Records, Schema

_NEW_DOCUMENT = "-DOCSTART-"


def conll_records(path: Path, schema: Schema, notes: list[str]) -> Records:
    """The tag is a line's last field. The sentences of a marked document are one group."""
    group = None
    with open_text(path, schema.encoding) as file:
        lines = ((number, line.removeprefix("\ufeff")) for number, line in enumerate(file, start=1))
        for is_filled, block in groupby(lines, key=lambda line: bool(line[1].strip())):
            sentence = [(n, _fields(line)) for n, line in block if is_filled and not _is_note(line)]
            if sentence and sentence[0][1][0] == _NEW_DOCUMENT:
                group, sentence = "", sentence[1:]
            if not sentence:
                continue
            tokens = [fields[0] for _, fields in sentence]
            tags = [fields[-1] for _, fields in sentence if fields[1:]]
            if group == "":  # by its opening, so that added documents move no others
                group = hashlib.sha256(" ".join(tokens).encode()).hexdigest()[:16]
            record = {"tokens": tokens, "tags": tags}
            yield f"line {sentence[0][0]}", record | ({"group": group} if group else {})


def _fields(line: str) -> list[str]:
    return [field.strip() for field in line.strip().split("\t" if "\t" in line.strip() else None)]


def _is_note(line: str) -> bool:
    """Unless the token is a hash."""
    return line.startswith("#") and not is_tag(_fields(line)[-1])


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
