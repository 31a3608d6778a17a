"""Reads one file, image folder or named data set into a table, checking every row."""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from fedloom.errors import InputError, suggestion
from fedloom.recipe import Label
from fedloom.recipe.loading import BUILT_IN_DATA
from fedloom.recipe.seeds import derive_seed
from tasks.columns import Columns
from tasks.data.built_in.cldr import cldr_rows
from tasks.data.built_in.cohorts import breast_cancer_rows, diabetes_rows
from tasks.data.built_in.dates import date_pairs, date_rows
from tasks.data.built_in.digits import digit_rows
from tasks.data.built_in.entities import entity_rows
from tasks.data.built_in.icd10 import icd10_rows
from tasks.data.folders.image_folders import image_records
from tasks.data.folders.listing import is_image_file
from tasks.data.folders.parts import Part
from tasks.data.folders.split_names import splits_in
from tasks.data.formats.files import file_records, hub_records, is_saved_data_set
from tasks.data.labels import name_key
from tasks.data.languages import normalise_language
from tasks.data.rows import cells, conversations
from tasks.data.rows.conversations import EARLIER_TURNS, LOST_TURNS, REASONING
from tasks.data.rows.entities import WORDS, spans_in, with_entities
from tasks.data.rows.label_lists import as_label_list
from tasks.data.rows.pairs import with_pair
from tasks.data.rows.problems import AmbiguityError, BlankError, ReadLog, how_to_ignore
from tasks.data.rows.schema import Records, Schema, column_key
from tasks.data.rows.tool_use import TOOL_USE, with_tool_use
from tasks.data.tables.cells import Cells, plain_cells, record_cells
from tasks.data.tables.reading import typed_table, with_row_ids

_BUILT_IN: dict[str, Callable[[], Iterable[Mapping[str, Any]]]] = {
    "builtin:breast-cancer": breast_cancer_rows,
    "builtin:cldr": cldr_rows,
    "builtin:date-pairs": date_pairs,
    "builtin:dates": date_rows,
    "builtin:diabetes": diabetes_rows,
    "builtin:digits": digit_rows,
    "builtin:entities": entity_rows,
    "builtin:icd10": icd10_rows,
}
# Columns that no file names, and that only some rows fill.
UNNAMED = (EARLIER_TURNS, REASONING, TOOL_USE, WORDS)
_BATCH_ROWS = 5000  # held as Python objects, which take several times the room
_SLIP_LIKENESS = 0.8


def read_part(part: Part, schema: Schema, log: ReadLog) -> pa.Table:
    """The rows that can be used, with "" for an absent value. `log` hears of the others."""
    if schema.columns.is_table:
        table = typed_table(table_cells(part, schema, log), part.name, schema, log)
        return with_row_ids(table, part.split)
    arrow_schema = pa.schema(
        (name, pa.large_binary() if name in schema.columns.images else pa.large_string())
        for name in dict.fromkeys((*schema.columns.names, *UNNAMED))
    )
    rows = _usable_rows(part, schema, log)
    batches = iter(lambda: list(islice(rows, _BATCH_ROWS)), [])
    return pa.Table.from_batches(
        (pa.RecordBatch.from_pylist(batch, arrow_schema) for batch in batches), arrow_schema
    )


def table_cells(part: Part, schema: Schema, log: ReadLog) -> Cells:
    if found := plain_cells(Path(part.source), schema):
        return found
    notes: list[str] = []
    records = _of_one_split(records_of(part, schema, notes), part, schema)
    found = record_cells(records, part.name, schema, log)
    log.notes += [f"{part.name}: {note}" for note in notes]
    return found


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


def checked_row(record: Any, schema: Schema, folder: Path) -> dict[str, Any]:
    """Raises a `ValueError` that says why the record cannot be used. No other record has a say."""
    if isinstance(record, cells.Unusable):
        raise ValueError(record.reason)
    if not isinstance(record, dict):
        raise ValueError("a row must be an object with named columns.")
    columns, found = schema.columns, _in_plain_cells(schema.cells(record), schema)
    if not all(map(found.__contains__, columns.required)):
        is_empty = schema.fits(record)
        raise BlankError("the conversation is empty." if is_empty else schema.missing(record))
    row = {name: _checked_cell(found.get(name), name, schema, folder) for name in columns.names}
    if row.get("file") == "" and columns.images and isinstance(found[columns.images[0]], str):
        row["file"] = cells.as_text(found[columns.images[0]], "file")
    if row.get("lang") and columns.has_plain("lang"):
        row["lang"] = normalise_language(row["lang"])
    if schema.takes_conversations:
        conversations.require_good_response(record, schema)
    for name in (*UNNAMED, LOST_TURNS):
        if name in found and name not in row and cells.as_text(found[name], name).strip():
            row[name] = cells.as_text(found[name], name)
    if sum(len(cell) for cell in row.values() if isinstance(cell, str)) > cells.MAX_ROW_CHARACTERS:
        raise ValueError(cells.ROW_TOO_LONG)
    return row


def with_mapping(columns: Columns, mapping: Mapping[str, str], key: str) -> Columns:
    """Refuses a name that the task does not read, which is most likely a slip."""
    schema = Schema(columns)
    for name in schema.unknown(mapping):
        if mapping[name] or column_key(name) not in (*schema.marks, "split"):
            hint = suggestion(name, schema.names)
            raise InputError(f"{key}: the task has no column {name!r}. {hint}")
    return columns.read_from(mapping)


def row_labels(rows: Dataset, columns: Columns) -> list[Label]:
    """Empty if the columns have no labels. One of a row's several stands for it, or else ""."""
    if columns.shape == "plain":
        return list(zip(*(rows[name][:] for name in columns.labels), strict=True))
    each = labels_by_row(rows, columns)
    return [own[derive_seed(0, *own) % len(own)] if own else ("",) for own in each]


def labels_by_row(rows: Dataset, columns: Columns) -> list[list[Label]]:
    """All of each row's labels, or the types of its entities, in one spelling each."""
    if columns.shape == "plain" or not columns.labels:
        return [[label] for label in row_labels(rows, columns.in_shape("plain"))]
    held = rows[columns.labels[0]][:]
    if columns.shape == "entities":
        names = [[span.label for span in spans_in(cell)] for cell in held]
    else:
        names = list(map(json.loads, held))
    counts = Counter(name for own in names for name in own)
    by_merit = sorted(counts, key=lambda one: (len(one), -counts[one], one), reverse=True)
    spelt = {name_key(name): name for name in by_merit}
    return [sorted({(spelt[name_key(name)],) for name in own}) for own in names]


def label_counts(rows: Dataset, columns: Columns) -> Counter[Label]:
    return Counter(label for own in labels_by_row(rows, columns) for label in own)


def row_languages(rows: Dataset, columns: Columns) -> list[str]:
    return rows["lang"][:] if columns.has_plain("lang") else [""] * len(rows)


def _in_plain_cells(found: dict[str, Any], schema: Schema) -> dict[str, Any]:
    columns = schema.columns
    if schema.takes_conversations:
        return with_tool_use(found, schema) or conversations.with_conversation(found, schema)
    if columns.shape == "entities":
        return with_entities(found, is_labelled=bool(columns.labels))
    if columns.shape == "label-lists":
        return found | {n: as_label_list(found[n], n) for n in columns.labels if n in found}
    return with_pair(found, schema) if columns.shape == "pairs" else found


def _usable_rows(part: Part, schema: Schema, log: ReadLog) -> Iterator[dict[str, Any]]:
    headers: dict[str, str | None] = {}
    notes, shortened = list[str](), list[str]()
    folder, has_rows = Path(part.source).parent, False
    for place, record in _of_one_split(records_of(part, schema, notes), part, schema):
        if isinstance(record, dict) and not record.keys() <= headers.keys():
            read_as = {c: name for name, claims in schema.sources(record).items() for c in claims}
            headers |= {header: read_as.get(header) for header in record}
        try:
            row = checked_row(record, schema, folder)
        except AmbiguityError as error:
            raise InputError(f"{part.name}, {place}: {error}") from None
        except ValueError as error:
            lacks_column = isinstance(error, BlankError) and not schema.fits(record)
            log.refuse(part.name, place, error, may_be_alone=has_rows or not lacks_column)
            continue
        has_rows = True
        if LOST_TURNS in row:
            shortened.append(place)
        yield row
    if has_rows:
        _require_named_columns(part.name, schema, list(headers))
    if shortened:
        notes.append(
            f"In {len(shortened):,} of the rows, the last turns have no response to learn, and so "
            f"teach nothing (first: {shortened[0]})."
        )
    log.notes += [f"{part.name}: {note}" for note in notes]
    log.headers |= headers


def _checked_cell(value: Any, name: str, schema: Schema, folder: Path) -> str | bytes:
    cell: str | bytes
    if name in schema.columns.images:
        cell = cells.as_image(value, name, folder)
    elif name in schema.columns.numbers:
        cell = cells.as_number(value, name)
    else:
        cell = cells.as_name(value, name) if name in schema.naming else cells.as_text(value, name)
    if name not in schema.columns.required or cell.strip():
        return cell
    if isinstance(value, cells.Unquoted):
        raise BlankError(
            f"{name!r} is {value} without quotes, which stands for a missing value. Fill it in, or "
            "put it in double quotes if it is meant as written."
        )
    raise BlankError(f"{name!r} is empty. Fill it in, or remove the row.")


def _of_one_split(records: Records, part: Part, schema: Schema) -> Records:
    """Such a column is not read as the splits, or one unit's row could move all the others."""
    found = set[str]()
    for place, record in records:
        headers = record if isinstance(record, dict) and not schema.has_other_split else ()
        for header in [name for name in headers if column_key(name) == "split"]:
            found |= splits_in(str(record[header])) or {part.split}
            if "train" in found and len(found) > 1:
                raise InputError(
                    f"{part.name}, {place}: by the column {header!r}, training rows and held-out "
                    "rows are mixed here. Give a folder that has them apart, as train.csv and "
                    f"test.csv or train/ and test/. To pool them, {how_to_ignore('split')}."
                )
        yield place, record


def _require_named_columns(source: str, schema: Schema, headers: list[str]) -> None:
    """A slip in the name of `group` would part each patient's rows without a sign."""
    if schema.unfound(headers):
        raise InputError(f"{source}: {schema.missing(headers)}")
    # A real site's names serve every task, so there an unknown one need not be a slip.
    unread = set(schema.columns.names) - schema.sources(headers).keys() - schema.mapped.keys()
    for name in schema.unknown(schema.columns.sources):
        if meant := get_close_matches(column_key(name), unread, n=1, cutoff=_SLIP_LIKENESS):
            raise InputError(f"columns: the task has no column {name!r}. Did you mean {meant[0]}?")
