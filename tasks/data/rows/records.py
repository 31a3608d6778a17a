"""From a source to its records, and from a record to the row that a task takes."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from fedloom.errors import InputError, suggestion
from fedloom.recipe.loading import BUILT_IN_DATA
from tasks.data.built_in.cldr import cldr_rows
from tasks.data.built_in.digits import digit_rows
from tasks.data.built_in.icd10 import icd10_rows
from tasks.data.folders.image_folders import image_records
from tasks.data.folders.listing import is_image_file
from tasks.data.folders.parts import Part
from tasks.data.formats.files import file_records, hub_records, is_saved_data_set
from tasks.data.languages import normalise_language
from tasks.data.limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from tasks.data.rows.cells import Unquoted, Unusable, as_image, as_name, as_number, as_text
from tasks.data.rows.conversations import EARLIER_TURNS, require_good_response, with_conversation
from tasks.data.rows.problems import BlankError, NoColumnError
from tasks.data.rows.schema import Records, Schema
from tasks.data.rows.turns import REASONING

_BUILT_IN: dict[str, Callable[[], Iterator[Mapping[str, Any]]]] = {
    f"{BUILT_IN_DATA}cldr": cldr_rows,
    f"{BUILT_IN_DATA}digits": digit_rows,
    f"{BUILT_IN_DATA}icd10": icd10_rows,
}


def records_of(part: Part, schema: Schema, notes: list[str]) -> Records:
    source, path = part.source, Path(part.source)
    if source.startswith(BUILT_IN_DATA):
        if source not in _BUILT_IN:
            raise InputError(f"There is no data set {source}. {suggestion(source, _BUILT_IN)}")
        return ((f"row {n}", row) for n, row in enumerate(_BUILT_IN[source](), start=1))
    if not path.is_absolute():
        return hub_records(source, part.split)
    is_folder = path.is_dir() and not is_saved_data_set(path)
    if schema.columns.images and (is_folder or is_image_file(path)):
        return image_records(path, part.within, schema, notes)
    return file_records(path, schema, notes)


def checked_row(
    record: Any, schema: Schema, folder: Path, passed_over: list[str]
) -> dict[str, Any]:
    """Raises a `ValueError` that says why the record cannot be used. No other record has a say."""
    if not isinstance(record, dict):
        is_known = isinstance(record, Unusable)
        raise ValueError(
            record.reason if is_known else "a row must be an object with named columns."
        )
    columns, cells = schema.columns, schema.cells(record)
    if schema.takes_conversations:
        cells = with_conversation(cells, schema, passed_over)
    if not all(map(cells.__contains__, columns.required)):
        if schema.fits(record):
            raise BlankError("the conversation is empty.")
        raise NoColumnError(schema.missing(record))
    row: dict[str, Any] = {}
    characters = 0
    for name in columns.names:
        value = cells.get(name)
        if name in columns.images:
            row[name] = as_image(value, name, folder)
        elif value is None:
            row[name] = ""
        elif name in columns.numbers:
            row[name] = as_number(value, name)
        else:
            row[name] = as_name(value, name) if name in schema.naming else as_text(value, name)
            characters += len(row[name])
        if name in columns.required and not row[name].strip():
            raise BlankError(_why_blank(name, value))
    if row.get("file") == "" and columns.images and isinstance(cells[columns.images[0]], str):
        row["file"] = as_text(cells[columns.images[0]], "file")
    if row.get("lang") and columns.has_plain("lang"):
        row["lang"] = normalise_language(row["lang"])
    if schema.takes_conversations:
        require_good_response(record, schema)
        for name in (EARLIER_TURNS, REASONING):
            if name in cells and name not in row and (text := as_text(cells[name], name)).strip():
                row[name] = text
                characters += len(text)
    if characters > MAX_ROW_CHARACTERS:
        raise ValueError(ROW_TOO_LONG)
    return row


def _why_blank(name: str, value: Any) -> str:
    if isinstance(value, Unquoted):
        return (
            f"{name!r} is {value} without quotes, which stands for a missing value. Fill it in, or "
            "put it in double quotes if it is meant as written."
        )
    return f"{name!r} is empty. Fill it in, or remove the row."
