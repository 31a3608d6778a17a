"""Reads any source into a `datasets.Dataset` of text and image columns, checking every row."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from fedloom.errors import InputError, suggestion
from fedloom.recipe import Label
from fedloom.recipe_file import BUILT_IN_DATA
from tasks.base import Columns
from tasks.data.cells import as_image, as_name, as_text
from tasks.data.cldr import cldr_rows
from tasks.data.conversations import EARLIER_TURNS, with_conversation
from tasks.data.digits import digit_rows
from tasks.data.folders import image_records, is_image_file
from tasks.data.formats import file_records, hub_records
from tasks.data.icd10 import icd10_rows
from tasks.data.languages import normalise_language
from tasks.data.layout import Layout, Records, column_key
from tasks.data.limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG

_BUILT_IN: dict[str, Callable[[], Iterator[Mapping[str, Any]]]] = {
    f"{BUILT_IN_DATA}cldr": cldr_rows,
    f"{BUILT_IN_DATA}digits": digit_rows,
    f"{BUILT_IN_DATA}icd10": icd10_rows,
}
_BATCH_ROWS = 5000  # held as Python objects, which take several times the room

_log = logging.getLogger(__name__)


@dataclass
class Remarks:
    """How a source was read."""

    notes: list[str] = field(default_factory=list)  # what was guessed or passed over
    headers: dict[str, str | None] = field(default_factory=dict)  # each with what it was read as


def read_rows(
    source: str,
    columns: Columns,
    hub_split: str = "train",
    warn: Callable[[str], None] | None = None,
) -> Dataset:
    """`source` is an absolute path, a built-in name or a hub name. Absent values become ""."""

    def refuse(problem: str) -> None:
        raise InputError(problem) from None

    remarks = Remarks()
    rows = read_usable_rows(source, columns, remarks, refuse, hub_split)
    if not len(rows):
        raise InputError(f"{source} has no rows.")
    for note in remarks.notes:
        (warn or _log.warning)(f"{source}: {note}")
    return rows


def read_usable_rows(
    source: str,
    columns: Columns,
    remarks: Remarks,
    refuse: Callable[[str], None],
    hub_split: str = "train",
) -> Dataset:
    """Tells `refuse` of each row that cannot be used, and goes on if that returns."""
    layout, folder = Layout(columns), Path(source).parent
    counts, first_places = Counter[str](), dict[str, str]()  # of what rows had passed over

    def usable() -> Iterator[dict[str, Any]]:
        for place, record in _records(source, layout, remarks.notes, hub_split):
            try:
                if not isinstance(record, dict):
                    raise ValueError("a row must be an object with named columns.")
                if not record.keys() <= remarks.headers.keys():
                    sources = layout.sources(record).items()
                    read_as = {claim: name for name, claims in sources for claim in claims}
                    remarks.headers |= {header: read_as.get(header) for header in record}
                passed_over: list[str] = []
                yield _checked(record, layout, folder, passed_over)
                for what in passed_over:
                    counts[what] += 1
                    first_places.setdefault(what, place)
            except ValueError as error:
                refuse(f"{source}, {place}: {error}")

    table = _as_table(usable(), columns)
    for what, count in counts.items():
        remarks.notes.append(f"In {count:,} of the rows, {what} (first: {first_places[what]}).")
    unread = [column_key(header) for header, name in remarks.headers.items() if not name]
    if layout.takes_conversations and "system" in unread and "system" not in layout.mapped:
        remarks.notes.append(
            'The column "system" is not read. If it is a system prompt, set columns.system to it.'
        )
    for name, header in layout.mapped.items():
        if column_key(header) not in map(column_key, remarks.headers):
            remarks.notes.append(f"It has no column {header!r} to read as {name}.")
    remarks.notes += [f"columns: {slip}" for slip in _slips(columns.sources, layout)]
    return Dataset(table, fingerprint="rows")


def count_missing(source: str, columns: Columns) -> int:
    """How many of the columns that a task needs the first row lacks."""
    layout = Layout(columns)
    try:
        _, record = next(_records(source, layout, [], "train"))
    except (InputError, StopIteration):
        record = None
    if not isinstance(record, dict):
        # If a folder has a fault, it is a task with images that can name it.
        return len(columns.required) + (bool(columns.images) != Path(source).is_dir())
    return 0 if layout.fits(record) else len(set(columns.required) - set(layout.sources(record)))


def with_mapping(columns: Columns, mapping: Mapping[str, str], key: str) -> Columns:
    """Refuses a name that the task does not read, which is most likely a slip."""
    if slips := _slips(mapping, Layout(columns)):
        raise InputError(f"{key}: {slips[0]}")
    return columns.read_from(mapping)


def row_labels(rows: Dataset, columns: Columns) -> list[Label]:
    """Empty if the columns have no labels."""
    return list(zip(*(rows[name][:] for name in columns.labels), strict=True))


def row_languages(rows: Dataset, columns: Columns) -> list[str]:
    return rows["lang"][:] if columns.has_plain("lang") else [""] * len(rows)


def _slips(mapping: Mapping[str, str], layout: Layout) -> list[str]:
    """A real site's mapping serves every task, so there these are only warnings."""
    return [
        f"the task has no column {name!r}. {suggestion(name, layout.names)}"
        for name in mapping
        if column_key(name) not in map(column_key, layout.names)
    ]


def _records(source: str, layout: Layout, notes: list[str], hub_split: str) -> Records:
    if source.startswith(BUILT_IN_DATA):
        if source not in _BUILT_IN:
            raise InputError(f"There is no data set {source}. {suggestion(source, _BUILT_IN)}")
        return ((f"row {n}", row) for n, row in enumerate(_BUILT_IN[source](), start=1))
    path = Path(source)
    if not path.is_absolute():
        return hub_records(source, hub_split)
    if layout.columns.images and (path.is_dir() or is_image_file(path)):
        return image_records(path, layout, notes)
    return file_records(path, layout, notes)


def _checked(
    record: dict[str, Any], layout: Layout, folder: Path, passed_over: list[str]
) -> dict[str, Any]:
    columns, cells = layout.columns, layout.cells(record, passed_over)
    if layout.takes_conversations:
        cells = with_conversation(cells, "output" in columns.required, passed_over)
    row: dict[str, Any] = {}
    characters = 0
    for name in columns.names:
        value = cells.get(name)
        if name in columns.images:
            row[name] = as_image(value, name, folder)
        elif value is None:
            row[name] = ""
        else:
            row[name] = as_name(value, name) if name in layout.naming else as_text(value, name)
            characters += len(row[name])
        if name in columns.required and not row[name].strip():
            if name not in cells:
                raise ValueError(layout.missing(name, record))
            raise ValueError(f"{name!r} is empty. Fill it in, or remove the row.")
    if row.get("file") == "" and columns.images and isinstance(cells[columns.images[0]], str):
        row["file"] = as_text(cells[columns.images[0]], "file")
    if row.get("lang") and columns.has_plain("lang"):
        row["lang"] = normalise_language(row["lang"])
    if earlier := cells.get(EARLIER_TURNS):
        row[EARLIER_TURNS] = earlier
    if characters + len(earlier or "") > MAX_ROW_CHARACTERS:
        raise ValueError(ROW_TOO_LONG)
    return row


def _as_table(rows: Iterator[dict[str, Any]], columns: Columns) -> pa.Table:
    schema = pa.schema(
        (name, pa.large_binary() if name in columns.images else pa.large_string())
        for name in (*columns.names, EARLIER_TURNS)
    )
    batches = iter(lambda: list(islice(rows, _BATCH_ROWS)), [])
    table = pa.Table.from_batches((pa.RecordBatch.from_pylist(b, schema) for b in batches), schema)
    has_turns = table[EARLIER_TURNS].null_count < len(table)
    return table if has_turns else table.drop_columns(EARLIER_TURNS)
