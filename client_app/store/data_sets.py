"""Looks at a real site's data sets side by side, to find those that hold the same people."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from client_app.gate.site_file import DataSet, SiteFile
from client_app.store.ledger import reading
from client_app.store.same_people import KnownPeople, People
from client_app.store.site_store import SiteStore
from fedloom.errors import InputError
from fedloom.messages import Instructions
from fedloom.privacy.terms import Terms
from fedloom.recipe import SiteRecipe
from fedloom.recipe.table import TABLE
from fedloom.recipe.task_kinds import TASKS
from fedloom.recipe.toml_file import validated
from tasks.base import Columns
from tasks.data.first_row import has_lists
from tasks.data.labels import name_key
from tasks.data.sources import count_missing, read_splits
from tasks.data.splitting.splits import contents
from tasks.registry import columns_of

_log = logging.getLogger(__name__)


def shared_terms(site: SiteFile, store: SiteStore, asked: Instructions) -> dict[str, Terms]:
    """Of the other data sets on the budget of the one that is asked for."""
    name = asked.recipe.data.name
    if asked.basis is None:  # so at the start of every job
        columns = columns_of(asked.recipe)
        _note_people(site, store, name, _as_table(site.data[name]) if columns.is_table else columns)
        note_people_with_a_budget(site, store, asked.recipe)
    others = store.people.sharing(name, site.data)
    if others and asked.basis is None:
        _log.info("The data set %s shares its budget with %s.", name, ", ".join(others))
    return {other: site.data[other].privacy if other in site.data else Terms() for other in others}


def note_people_with_a_budget(
    site: SiteFile, store: SiteStore, job: SiteRecipe | None = None
) -> None:
    """Notes the people of the data sets that have a spend or a cap, besides that of the `job`."""
    but = job and job.data.name
    for name, files in site.data.items():
        if name != but and (files.privacy.demands_privacy or name in store.ledger.data_sets()):
            with suppress(InputError):  # what was noted of it earlier still counts
                _note_people(site, store, name, likely_columns(files, site, job)[0])


def shared_budgets(site: SiteFile) -> list[list[str]]:
    """As they will be at the next job. Changes nothing."""
    with reading(site.folder.store, missing_ok=True) as ledger:
        people = KnownPeople(ledger.query)
        known = people.by_name()
        for name, files in site.data.items():
            with suppress(InputError):
                found = _people(site, files, likely_columns(files, site)[0])
                known[name] = found | known.get(name, found)
        groups = {tuple(sorted([n, *people.sharing(n, site.data, known)])) for n in site.data}
    return [list(group) for group in sorted(groups) if len(group) > 1]


def likely_columns(
    files: DataSet, site: SiteFile, job: SiteRecipe | None = None
) -> tuple[Columns, list[str]]:
    """Those of the tasks that the file suits, and those tasks. The task of a `job` counts too."""
    offered = {TABLE: _as_table(files)} if files.table_columns else {}
    for kind in (*site.allow.tasks, *(kind for kind in TASKS if kind != TABLE)):
        task = {"kind": kind, "model": "any-model", "label_columns": files.label_columns}
        with suppress(InputError):  # a listed task may need settings, or not be installed
            offered[kind] = columns_of(validated(SiteRecipe, {"task": task}, "The task"))
    if job and job.task.is_own:
        offered[job.task.kind] = columns_of(job)
    if not offered:
        raise InputError("label_columns must differ from each other, and from text and image.")
    offered = {
        kind: columns.requiring(files.privacy.unit).read_from(files.columns)
        for kind, columns in offered.items()
    }
    for kind, columns in offered.items():
        if kind in TASKS and "task.multi_label" in TASKS[kind].keys and has_lists(files, columns):
            offered[kind] = columns.in_shape("label-lists")
    nearest = min(offered.values(), key=partial(count_missing, files))
    return nearest, [kind for kind, columns in offered.items() if columns == nearest]


def _as_table(files: DataSet) -> Columns:
    """With all that is offered, so that its people do not depend on a job's choice of columns."""
    return Columns.of_table(dict.fromkeys(files.table_columns, "any"))


def _note_people(site: SiteFile, store: SiteStore, name: str, columns: Columns) -> None:
    files = site.data[name]
    states = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in _paths(files)]
    settings: list[object] = [
        files.columns,
        files.encoding,
        files.skip_bad_rows,
        _id_columns(site, files),
    ]
    settings += [columns.required, files.values] if columns.is_table else []
    stamp = hashlib.sha256(json.dumps([states, settings, columns.content]).encode()).hexdigest()
    if store.people.stamps().get(name) != stamp:
        people = _people(site, files, columns)
        with store.transaction():
            store.people.add(name, stamp, people)


def _people(site: SiteFile, files: DataSet, columns: Columns) -> People:
    units = [
        name for name in _id_columns(site, files) if name not in (*columns.labels, *columns.kinds)
    ]
    columns = replace(columns, optional=(*columns.optional, *sorted({*units} - {*columns.names})))
    rows = read_splits(files, columns, warn=lambda note: None).rows
    ids = [name_key(cell) for name in units for cell in rows[name][:]]
    if files.path.is_file():  # another task reads other columns of the same file
        with files.path.open("rb") as file:
            ids.append(hashlib.file_digest(file, "sha256").hexdigest())
    return People.of(filter(None, ids), map(json.dumps, contents(rows, columns)))


def _id_columns(site: SiteFile, files: DataSet) -> Sequence[str]:
    """The other data sets' too, as the same patients may well be offered without a `unit`."""
    headers = {
        other.columns.get(name, name)
        for other in site.data.values()
        for name in ("group", other.privacy.unit or "group")
    }
    own = {"group", files.privacy.unit or "group"}
    return sorted(own | (headers - {"", *files.columns.values()}))


def _paths(files: DataSet) -> Iterator[Path]:
    for path in filter(None, (files.path, files.test_path)):
        yield from filter(Path.is_file, [path, *sorted(path.rglob("*"))])
