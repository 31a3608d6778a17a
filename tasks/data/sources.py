"""All the rows that a recipe or a site's file names, by the split that they were given for."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import pyarrow as pa
from datasets import Dataset

from fedloom.errors import InputError
from fedloom.recipe import Label
from fedloom.recipe.data import DataSettings
from fedloom.storage.site_folder import SPLITS
from tasks.columns import Columns
from tasks.data import spellings
from tasks.data.folders.parts import Part, parts_of, require_trained_sites
from tasks.data.reading import UNNAMED, read_part, records_of
from tasks.data.rows.problems import ReadLog
from tasks.data.rows.schema import Notation, Schema

SITE_COLUMN = "__file__"  # in rows from a folder of per-site files: the site's name

_log = logging.getLogger(__name__)


class Files(Protocol):
    """A recipe's [data], or a data set of a site's file."""

    @property
    def path(self) -> str | Path | None: ...
    @property
    def test_path(self) -> str | Path | None: ...
    @property
    def columns(self) -> Mapping[str, str]: ...
    @property
    def encoding(self) -> str | None: ...
    @property
    def decimal(self) -> str | None: ...
    @property
    def values(self) -> Mapping[str, Mapping[str, str]]: ...
    @property
    def skip_bad_rows(self) -> bool: ...


@dataclass(frozen=True)
class SourceRows:
    rows: Dataset  # those to split, then any given validation rows, then any given test rows
    parts: dict[str, range]  # where those three are
    named: frozenset[str]  # the task's columns that some file has, even if empty


def read_rows(source: str, columns: Columns) -> Dataset:
    """`source` is an absolute path, a built-in name or a hub name."""
    return read_splits(DataSettings(path=source, columns=dict(columns.sources)), columns).rows


def is_by_site(files: Files, columns: Columns) -> bool:
    """Whether the rows will have `SITE_COLUMN`."""
    return parts_of(str(files.path), schema_for(files, columns))[0].site is not None


def read_splits(
    files: Files,
    columns: Columns,
    warn: Callable[[str], None] = _log.warning,
    labels: Sequence[Label] | None = None,
    private: bool = False,
) -> SourceRows:
    """Each label and id gets one spelling in all rows.

    `labels` are a simulation's, and empty if the rows are to decide. A real site gives none, or
    its rows' fingerprint would tell a coordinator which labels it holds.
    """
    log = ReadLog(goes_on=files.skip_bad_rows)
    tables = read_parts(files, columns, log, labels, private)
    if empty := [part.name for part, table in tables.items() if not len(table)]:
        raise InputError(str(next(iter(log.problems_of(empty[0])), f"{empty[0]} has no rows.")))
    for warning in log.warnings():
        warn(warning)
    joined, parts, start = [], {}, 0
    for split in SPLITS:
        if own := [table for part, table in tables.items() if part.split == split]:
            joined.append(pa.concat_tables(own))
            parts[split] = range(start, start + len(joined[-1]))
            start = parts[split].stop
    if "train" not in parts:
        raise InputError(f"{files.path} has no rows to train on: its names give only other splits.")
    return SourceRows(as_dataset(joined), parts, frozenset(filter(None, log.headers.values())))


def read_parts(
    files: Files, columns: Columns, log: ReadLog, labels: Sequence[Label] | None, private: bool
) -> spellings.Tables:
    schema, tables = schema_for(files, columns, private and labels is None), {}
    parts = parts_in(files, schema)
    require_trained_sites(parts)
    # Training rows first, since an id keeps its first spelling.
    for part in sorted(parts, key=lambda part: part.split != "train"):
        table = read_part(part, schema, log)
        if part.site is not None:
            table = table.append_column(SITE_COLUMN, pa.repeat(part.site, len(table)))
        tables[part] = table
    for place, column in enumerate(columns.labels if columns.has_one_label else ()):
        spellings.respell_labels(tables, column, [label[place] for label in labels or ()], log)
        missing = spellings.missing_labels(tables, column)
        # Where the job lists its labels, that list says what -1 is, and sites leave others out.
        if missing and labels is not None and not labels:
            spellings.refuse_unlabelled(tables, column, missing, log)
    # A unit's rows may respell each other. In a private job, no other row may.
    ids = schema.naming.difference(columns.labels, ["lang"], columns.optional if private else ())
    for column in sorted(ids):
        spellings.respell_ids(tables, column, f"Values of {column}", log)
    if any(part.site for part in tables):
        spellings.respell_ids(tables, SITE_COLUMN, "Site names", log)
    return tables


def as_dataset(tables: Sequence[pa.Table]) -> Dataset:
    """Without the unnamed columns, unless some row fills them."""
    used = []
    for table in tables:
        names = set(UNNAMED).intersection(table.column_names)
        used.append(table.drop_columns([n for n in names if table[n].null_count == len(table)]))
    return Dataset(pa.concat_tables(used, promote_options="default"), fingerprint="rows")


def count_missing(files: Files, columns: Columns) -> int:
    """How many of the columns that a task needs the first row lacks."""
    schema = schema_for(files, columns)
    try:
        _, record = next(records_of(parts_of(str(files.path), schema)[0], schema, []))
    except (InputError, StopIteration):
        record = None
    if not isinstance(record, dict):
        # If a folder has a fault, it is a task with images that can name it.
        return len(columns.required) + (bool(columns.images) != Path(str(files.path)).is_dir())
    return len(schema.lacking(record))


def schema_for(files: Files, columns: Columns, is_private_site: bool = False) -> Schema:
    notation = Notation(files.decimal, files.values, is_private_site)
    return Schema(columns.read_from(files.columns), files.encoding, notation=notation)


def parts_in(files: Files, schema: Schema) -> list[Part]:
    if files.path is None:
        raise InputError("data.path: a simulation needs this key. It says where the rows are.")
    parts = parts_of(str(files.path), schema)
    if not files.test_path:
        return parts
    tests = parts_of(str(files.test_path), schema, {part.site for part in parts if part.site})
    for split in ("test", "validation", "train"):  # a folder may hold the other splits too
        if own := [replace(part, split="test") for part in tests if part.split == split]:
            break
    if (parts[0].site is None) != (own[0].site is None):
        raise InputError(
            "data.path and data.test_path must both be folders of per-site files, or neither."
        )
    places = {Path(part.name) for part in own}
    kept = [part for part in parts if part.split == "train" or Path(part.name) not in places]
    if rivals := [part.name for part in kept if part.split == "test"]:
        raise InputError(
            f"data.test_path gives the test rows, and so does {rivals[0]} in data.path. Remove one."
        )
    return kept + own
