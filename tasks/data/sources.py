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
from fedloom.report.wording import listed
from tasks.columns import Columns
from tasks.data.folders.parts import Part, parts_of, require_trained_sites
from tasks.data.labels import name_key
from tasks.data.reading import as_dataset, read_part, require_rows
from tasks.data.rows.problems import ReadLog
from tasks.data.rows.records import records_of
from tasks.data.rows.schema import Schema
from tasks.data.spellings import (
    NO_LABEL,
    id_spellings,
    is_on_scale,
    label_spellings,
    respelled,
    spelling_groups,
)

SITE_COLUMN = "__file__"  # in rows from a folder of per-site files: the site's name

Tables = dict[Part, pa.Table]

_IF_A_CLASS = "If it is a class, list it with the others in task.labels."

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
    def skip_bad_rows(self) -> bool: ...


@dataclass(frozen=True)
class SourceRows:
    train: Dataset  # all that is left for Fedloom to split
    validation: Dataset | None = None
    test: Dataset | None = None
    named: frozenset[str] = frozenset()  # the task's columns that some file has, even if empty


def is_by_site(files: Files, columns: Columns) -> bool:
    """Whether the rows will have `SITE_COLUMN`."""
    return parts_of(str(files.path), _schema(files, columns))[0].site is not None


def read_splits(
    files: Files,
    columns: Columns,
    warn: Callable[[str], None] | None = None,
    labels: Sequence[Label] | None = None,
    private: bool = False,
) -> SourceRows:
    """Each label and id gets one spelling in all rows.

    `labels` are a simulation's, and empty if the rows are to decide. A real site gives none, or
    its rows' fingerprint would tell a coordinator which labels it holds.
    """
    findings = ReadLog(goes_on=files.skip_bad_rows)
    tables = read_parts(files, columns, findings, labels, private)
    for part, table in tables.items():
        require_rows(part.name, table, findings)
    for warning in findings.warnings():
        (warn or _log.warning)(warning)

    def joined(split: str) -> Dataset | None:
        own = [table for part, table in tables.items() if part.split == split]
        return as_dataset(pa.concat_tables(own)) if own else None

    if (train := joined("train")) is None:
        raise InputError(f"{files.path} has no rows to train on: its names give only other splits.")
    named = frozenset(filter(None, findings.headers.values()))
    return SourceRows(train, joined("validation"), joined("test"), named)


def read_parts(
    files: Files,
    columns: Columns,
    findings: ReadLog,
    labels: Sequence[Label] | None = None,
    private: bool = False,
) -> Tables:
    schema, tables = _schema(files, columns), {}
    parts = _parts(files, schema)
    require_trained_sites(parts)
    # Training rows first, since an id keeps its first spelling.
    for part in sorted(parts, key=lambda part: part.split != "train"):
        table = read_part(part, schema, findings)
        if part.site is not None:
            table = table.append_column(SITE_COLUMN, pa.repeat(part.site, len(table)))
        tables[part] = table
    for place, column in enumerate(columns.labels):
        own = None if labels is None else [label[place] for label in labels]
        tables = _with_one_spelling(tables, column, own or [], findings)
        tables = _without_missing_labels(tables, column, own, findings)
    # A unit's rows may respell each other. In a private job, no other row may.
    ids = schema.naming.difference(columns.labels, ["lang"], columns.optional if private else ())
    for column in sorted(ids) + [SITE_COLUMN] * any(part.site for part in tables):
        if changes := id_spellings(spelling_groups(tables.values(), column)):
            tables = {part: respelled(table, column, changes) for part, table in tables.items()}
            findings.notes.append(
                f"{'Site names' if column == SITE_COLUMN else f'Values of {column}'} that differ "
                f"only as P1 and p1 do, or 1 and 1.0, are read as one ({len(changes):,} of them)."
            )
    return tables


def count_missing(files: Files, columns: Columns) -> int:
    """How many of the columns that a task needs the first row lacks."""
    schema = _schema(files, columns)
    try:
        _, record = next(records_of(parts_of(str(files.path), schema)[0], schema, []))
    except (InputError, StopIteration):
        record = None
    if not isinstance(record, dict):
        # If a folder has a fault, it is a task with images that can name it.
        return len(columns.required) + (bool(columns.images) != Path(str(files.path)).is_dir())
    return len(schema.lacking(record))


def _schema(files: Files, columns: Columns) -> Schema:
    return Schema(columns.read_from(files.columns), files.encoding)


def _parts(files: Files, schema: Schema) -> list[Part]:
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


def _with_one_spelling(
    tables: Tables, column: str, given: Sequence[str], findings: ReadLog
) -> Tables:
    if changes := label_spellings(spelling_groups(tables.values(), column), given):
        merged = listed([f"{other[:40]!r} as {one[:40]!r}" for other, one in changes.items()])
        findings.notes.append(f"A label has one spelling, so these are read alike: {merged}.")
    return {part: respelled(table, column, changes) for part, table in tables.items()}


def _without_missing_labels(
    tables: Tables, column: str, given: Sequence[str] | None, findings: ReadLog
) -> Tables:
    """Where the job lists its labels, that list says what -1 is, and sites leave others out."""
    held = {part: set(spelling_groups([table], column)) for part, table in tables.items()}
    trained = set[str]().union(*(held[part] for part in tables if part.split == "train"))
    if not trained:
        return tables
    for split in ("validation", "test"):
        own = [part for part in tables if part.split == split]
        if (codes := {key for part in own for key in held[part]}) and codes <= NO_LABEL:
            raise InputError(
                f"{own[0].name}: the {split} rows have no labels, since {column!r} is "
                f"{' or '.join(sorted(codes))} in all of them. Give labelled rows, or the training "
                "rows alone."
            )
    every = set[str]().union(*held.values())
    missing = {
        code for code in every & NO_LABEL if not (code in trained and is_on_scale(code, every))
    }
    if given is None or given or not missing:
        return tables
    kept = {}
    for part, table in tables.items():
        keys = [name_key(cell) for cell in table[column].to_pylist()]
        for number, key in enumerate(keys, 1):
            if key in missing:
                cause = f"{column!r} is {key}, which stands for no label. {_IF_A_CLASS}"
                findings.refuse(part.name, f"record {number}", cause)
        kept[part] = table.filter(pa.array([key not in missing for key in keys], pa.bool_()))
    return kept
