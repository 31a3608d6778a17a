"""What a simulation's recipe may leave to its table: the features, their values and the model."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedloom.errors import InputError, suggestion
from fedloom.recipe import TaskSettings
from fedloom.recipe.table import MLP, REGRESSIONS
from fedloom.report.wording import listed
from tasks.columns import Columns
from tasks.data.labels import name_key
from tasks.data.reading import table_cells
from tasks.data.rows.problems import ReadLog
from tasks.data.rows.schema import Schema, column_key
from tasks.data.sources import Files, parts_in, schema_for
from tasks.data.tables import values

_MOST_LEVELS = 100
_FEW_GROUPS = 10
_SUFFIX = r" ?(id|no\.?|nr\.?|number|name)"
_AN_ID = re.compile(
    rf"(patient|pat|u?subj|subject|person|participant)({_SUFFIX})?|(record|case|study){_SUFFIX}"
    r"|(.* )?(id|mrn)|index|(first|last|full|sur)? ?name"
    r"|unnamed: \d+|\(column \d+\)|index level \d+"
)


def found_settings(
    task: TaskSettings,
    files: Files,
    others: Collection[str],
    is_fitted: bool,
    warn: Callable[[str], None],
) -> dict[str, Any]:
    """Keys of [task]. `others` are the columns that name a row's site and its unit."""
    for name in set(map(column_key, others)) & set(map(column_key, task.features)):
        raise InputError(
            f"task.features: {name!r} names the site or the patient. For an intercept at each "
            "site, set task.site_intercepts = true."
        )
    named = (*task.outcome, *task.features, *others)
    schema = schema_for(files, Columns(tuple(dict.fromkeys(named)), (), ()))
    texts = _all_columns(files, schema)
    _require_no_arm(texts, named)
    taken = {*map(column_key, named), "group"}
    names = task.features or [name for name in texts if column_key(name) not in taken]
    for key in ("categories", "dates", "ranges"):
        for name in sorted(set(getattr(task, key)) - {*names, *task.outcome}):
            raise InputError(f"task.{key}: there is no column {name!r}. {suggestion(name, names)}")

    found: dict[str, Any] = {"features": [], "categories": {}, "dates": []}
    unused = []
    for name in (*names, *([] if is_fitted else task.outcome)):
        kind = "category" if name in task.categories else "date" if name in task.dates else None
        kind = kind or values.likely_kind(texts[name])
        levels = task.categories.get(name) or (_levels(texts[name]) if kind == "category" else [])
        if fault := _why_unusable(name, texts[name], kind, levels, task):
            if name in named:
                raise InputError(f"task.features: {name!r} {fault}. Leave it out.")
            unused.append(f"{name!r} ({fault})")
            continue
        found["features"] += [name] * (name in names)
        found["categories"] |= {name: levels} if levels else {}
        found["dates"] += [name] * (kind == "date")
    if unused:
        warn(
            f"Columns that are left out: {listed(unused)}. If one names a patient who has several "
            "rows, give it as data.columns.group."
        )
    if not found["features"]:
        raise InputError(f"{files.path} has no column that could be a feature.")
    return found | (_outcome(task, texts[task.outcome[0]]) if is_fitted and task.outcome else {})


def _all_columns(files: Files, schema: Schema) -> dict[str, pa.Array]:
    """Those that some training file has, over all files, under the job's names."""
    found: dict[str, list[pa.Array]] = {}
    renaming = {column_key(own): name for name, own in files.columns.items()}
    spelt = {column_key(name): name for name in schema.columns.names}
    for part in sorted(parts_in(files, schema), key=lambda part: part.split != "train"):
        table = table_cells(part, schema, log := ReadLog(goes_on=True)).table
        if not len(table):
            raise InputError(str(next(iter(log.problems.values()), f"{part.name} has no rows.")))
        if schema.lacking(table.column_names):
            raise InputError(f"{part.name}: {schema.missing(table.column_names)}")
        for header, column in zip(table.column_names, table.columns, strict=True):
            if column_key(header) in map(column_key, files.columns.keys()) and (
                column_key(header) not in renaming
            ):
                continue  # its name has been given to another column, or to none
            name = renaming.get(column_key(header), header.strip())
            name = spelt.setdefault(column_key(name), name)
            if name in found or part.split == "train":
                found.setdefault(name, []).append(column.combine_chunks())
    stated = {column_key(name): own for name, own in files.values.items()}
    for name in sorted(set(files.values) - {n for n in files.values if column_key(n) in spelt}):
        raise InputError(f"data.values: there is no column {name!r}. {suggestion(name, found)}")
    return {
        name: values.renamed(_joined(parts), stated.get(column_key(name), {}))
        for name, parts in found.items()
    }


def _joined(parts: list[pa.Array]) -> pa.Array:
    return pa.concat_arrays([one.cast("string") for one in parts]) if parts[1:] else parts[0]


def _levels(cells: pa.Array) -> list[str]:
    """In sorted order, each in its commonest spelling."""
    spellings = defaultdict[str, Counter[str]](Counter)
    for one in pc.value_counts(values.as_names(cells)).to_pylist():
        spellings[name_key(one["values"])][one["values"]] = one["counts"]
    best = [min(own, key=lambda s: (-own[s], len(s), s)) for key, own in spellings.items() if key]
    if all(re.fullmatch(r"-?\d+(\.\d+)?", name) for name in best):
        return sorted((re.sub(r"\.0+$", "", name) for name in best), key=float)
    return sorted(best, key=name_key)


def _why_unusable(
    name: str, cells: pa.Array, kind: str, levels: list[str], task: TaskSettings
) -> str | None:
    if task.categories.get(name):
        return None
    if kind == "category" and not levels:
        return "is empty"
    # Its values would be written into the outputs.
    if len(levels) > _MOST_LEVELS or (
        len(levels) > 10 and 2 * len(levels) > len(cells.drop_null())
    ):
        return "has too many values for a category"
    if task.features or name in task.outcome:
        return None
    is_id = _AN_ID.fullmatch(column_key(name)) or (kind == "number" and _counts_rows(cells))
    return "looks like an id" if is_id else None


def _counts_rows(cells: pa.Array) -> bool:
    if len(cells) < 20 or len(cells.slice(0, 100).unique()) < min(len(cells), 100):
        return False
    return bool((np.diff(np.sort(values.readings(cells, "number").first)) == 1).all())


def _require_no_arm(texts: dict[str, pa.Array], named: Collection[str]) -> None:
    for name in (name for name in texts if column_key(name) == "group" and name not in named):
        count = len(_levels(texts[name]))
        if 0 < count <= min(_FEW_GROUPS, len(texts[name]) / 5):
            raise InputError(
                f"The column {name!r} would name each row's patient, but has only {count} values. "
                "If it is a trial's arm or the like, list it in task.features. To leave it unread, "
                'set data.columns.group = "".'
            )


def _outcome(task: TaskSettings, cells: pa.Array) -> dict[str, Any]:
    """Two values make a logistic model, and any other numbers a linear one."""
    is_open = task.model not in (*REGRESSIONS, MLP)
    if task.outcome[1:]:
        return {"model": "cox"} if is_open else {}
    if task.model in ("linear", "poisson"):
        return {}
    [name] = task.outcome
    labels = task.label_names or task.categories.get(name)
    is_class = task.model == "logistic" or name in task.categories
    is_class |= (is_text := values.likely_kind(cells) == "category")
    if not labels and (is_class or len(cells.unique()) < 10):
        labels = [one for one in _levels(cells) if is_text or one.lower() not in values.NO_NUMBER]
        labels = labels if is_class or len(labels) == 2 else []
    if labels and len(labels) > _MOST_LEVELS:
        raise InputError(
            f"task.outcome: {name!r} has {len(labels):,} values, too many for classes."
        )
    model = {"model": "logistic" if labels else "linear"} if is_open else {}
    return model | ({"labels": labels} if labels else {})
