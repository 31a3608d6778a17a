"""Reads one source into a `datasets.Dataset` of text and image columns, checking every row."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from datasets import Dataset

from fedloom.errors import InputError, suggestion
from fedloom.recipe import Label
from tasks.columns import Columns
from tasks.data.folders.parts import Part
from tasks.data.folders.split_names import splits_in
from tasks.data.rows.conversations import EARLIER_TURNS
from tasks.data.rows.problems import AmbiguityError, NoColumnError, ReadLog, how_to_ignore
from tasks.data.rows.records import checked_row, records_of
from tasks.data.rows.schema import Records, Schema, column_key
from tasks.data.rows.turns import REASONING

_BATCH_ROWS = 5000  # held as Python objects, which take several times the room
_SLIP_LIKENESS = 0.8

_log = logging.getLogger(__name__)


def read_rows(
    source: str,
    columns: Columns,
    hub_split: str = "train",
    warn: Callable[[str], None] | None = None,
    encoding: str | None = None,
    skip_bad_rows: bool = False,
) -> Dataset:
    """`source` is an absolute path, a built-in name or a hub name. Absent values become ""."""
    findings = ReadLog(goes_on=skip_bad_rows)
    table = read_part(Part(source, hub_split), Schema(columns, encoding), findings)
    require_rows(source, table, findings)
    for warning in findings.warnings():
        (warn or _log.warning)(warning)
    return as_dataset(table)


def read_part(part: Part, schema: Schema, findings: ReadLog) -> pa.Table:
    """The rows that can be used. `findings` hears of the others."""
    source, folder = part.name, Path(part.source).parent
    headers: dict[str, str | None] = {}
    notes: list[str] = []
    counts, first_places = Counter[str](), dict[str, str]()  # of what rows had passed over

    def usable() -> Iterator[dict[str, Any]]:
        has_rows = False
        for place, record in _of_one_split(records_of(part, schema, notes), part, schema):
            if isinstance(record, dict) and not record.keys() <= headers.keys():
                sources = schema.sources(record).items()
                read_as = {claim: name for name, claims in sources for claim in claims}
                headers.update({header: read_as.get(header) for header in record})
            passed_over: list[str] = []
            try:
                row = checked_row(record, schema, folder, passed_over)
            except AmbiguityError as error:
                raise InputError(f"{source}, {place}: {error}") from None
            except ValueError as error:
                may_be_alone = has_rows or not isinstance(error, NoColumnError)
                findings.refuse(source, place, error, may_be_alone)
                continue
            has_rows = True
            yield row
            for what in passed_over:
                counts[what] += 1
                first_places.setdefault(what, place)

    table = _as_table(usable(), schema.columns)
    if len(table):
        _require_named_columns(source, schema, list(headers))
    notes += [f"In {n:,} of the rows, {w} (first: {first_places[w]})." for w, n in counts.items()]
    findings.notes += [f"{source}: {note}" for note in notes]
    findings.headers |= headers
    return table


def require_rows(source: str, table: pa.Table, findings: ReadLog) -> None:
    if not len(table):
        raise InputError(str(next(iter(findings.problems_of(source)), f"{source} has no rows.")))


def as_dataset(table: pa.Table) -> Dataset:
    """Without the columns that only conversations have, unless some row fills them."""
    names = {EARLIER_TURNS, REASONING}.intersection(table.column_names)
    unused = [name for name in names if table[name].null_count == len(table)]
    return Dataset(table.drop_columns(unused), fingerprint="rows")


def with_mapping(columns: Columns, mapping: Mapping[str, str], key: str) -> Columns:
    """Refuses a name that the task does not read, which is most likely a slip."""
    schema = Schema(columns)
    for name in _unknown(mapping, schema):
        if mapping[name] or not (schema.is_mark(name) or schema.gives_splits(name)):
            hint = suggestion(name, schema.names)
            raise InputError(f"{key}: the task has no column {name!r}. {hint}")
    return columns.read_from(mapping)


def row_labels(rows: Dataset, columns: Columns) -> list[Label]:
    """Empty if the columns have no labels."""
    return list(zip(*(rows[name][:] for name in columns.labels), strict=True))


def row_languages(rows: Dataset, columns: Columns) -> list[str]:
    return rows["lang"][:] if columns.has_plain("lang") else [""] * len(rows)


def _of_one_split(records: Records, part: Part, schema: Schema) -> Records:
    """Such a column is not read as the splits, or one unit's row could move all the others."""
    gives_splits, found = lru_cache(maxsize=4096)(schema.gives_splits), set[str]()
    for place, record in records:
        for header in filter(gives_splits, record if isinstance(record, dict) else ()):
            found |= splits_in(str(record[header])) or {part.split}
            if "train" in found and len(found) > 1:
                raise InputError(
                    f"{part.name}, {place}: by the column {header!r}, training rows and held-out "
                    "rows are mixed here. Give a folder that has them apart, as train.csv and "
                    f"test.csv or train/ and test/. To pool them, {how_to_ignore('split')}."
                )
        yield place, record


def _unknown(mapping: Mapping[str, str], schema: Schema) -> list[str]:
    known = set(map(column_key, schema.names))
    return [name for name in mapping if column_key(name) not in known]


def _require_named_columns(source: str, schema: Schema, headers: list[str]) -> None:
    """A slip in the name of `group` would part each patient's rows without a sign."""
    if schema.unfound(headers):
        raise InputError(f"{source}: {schema.missing(headers)}")
    # A real site's names serve every task, so there an unknown one need not be a slip.
    unread = set(schema.columns.names) - schema.sources(headers).keys() - schema.mapped.keys()
    for name in _unknown(schema.columns.sources, schema):
        if meant := get_close_matches(column_key(name), unread, n=1, cutoff=_SLIP_LIKENESS):
            raise InputError(f"columns: the task has no column {name!r}. Did you mean {meant[0]}?")


def _as_table(rows: Iterator[dict[str, Any]], columns: Columns) -> pa.Table:
    arrow_schema = pa.schema(
        (name, pa.large_binary() if name in columns.images else pa.large_string())
        for name in dict.fromkeys((*columns.names, EARLIER_TURNS, REASONING))
    )
    batches = iter(lambda: list(islice(rows, _BATCH_ROWS)), [])
    return pa.Table.from_batches(
        (pa.RecordBatch.from_pylist(b, arrow_schema) for b in batches), arrow_schema
    )
