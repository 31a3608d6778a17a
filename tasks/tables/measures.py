"""What is described of any task's rows: a table's columns, or sizes, labels and languages."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import babel
import pyarrow as pa
from datasets import Dataset

from fedloom.recipe import SiteRecipe
from fedloom.recipe.table import Variable, variables_of
from tasks.columns import ROW_ID, Columns
from tasks.data.images import image_size
from tasks.data.labels import Labels
from tasks.data.reading import labels_by_row
from tasks.data.words import words_of
from tasks.registry import columns_of
from tasks.tables.frame import Frame

LANGUAGE = "lang"
_YES_OR_NO = ("no", "yes")

_Measure = tuple[Variable, list[Any]]


def measured_variables(recipe: SiteRecipe) -> list[Variable]:
    """They follow from the recipe alone."""
    columns = columns_of(recipe)
    none = pa.table(dict.fromkeys(columns.names, pa.array([], "string")))
    return list(measured(recipe, none, None).variables)


def measured(recipe: SiteRecipe, rows: pa.Table, unit: str | None) -> Frame:
    if (columns := columns_of(recipe)).is_table:
        return Frame.of(rows, variables_of(recipe.task), unit)
    found = [*_sizes(rows, columns), *_labels(recipe, rows, columns), *_languages(rows, columns)]
    table = {one.name: pa.array(own, "string" if one.levels else "float64") for one, own in found}
    table |= {ROW_ID: rows[unit]} if unit else {}
    return Frame.of(pa.table(table), [one for one, _ in found], unit and ROW_ID)


def _sizes(rows: pa.Table, columns: Columns) -> Iterator[_Measure]:
    for name in (name for name in columns.content if name not in columns.labels):
        cells = rows[name].to_pylist()
        if name in columns.images:
            sizes = [image_size(cell) if cell else (None, None) for cell in cells]
            for place, side in enumerate(("width", "height")):
                yield Variable(f"{name} {side}", "number"), [size[place] for size in sizes]
        elif name in columns.numbers:
            yield Variable(name, "number"), [float(cell) if cell else None for cell in cells]
        else:
            yield Variable(f"{name} characters", "number"), [len(c) if c else None for c in cells]
            words = [len(words_of(cell)) if cell else None for cell in cells]
            yield Variable(f"{name} words", "number"), words


def _labels(recipe: SiteRecipe, rows: pa.Table, columns: Columns) -> Iterator[_Measure]:
    if not columns.labels:
        return
    labels, name = Labels(recipe.task), ", ".join(columns.labels)
    held = labels_by_row(Dataset(rows, fingerprint="rows"), columns)
    if columns.has_one_label:
        yield Variable(name, "category", tuple(labels.names)), [", ".join(one) for [one] in held]
        return
    numbers = [set(map(labels.find, own)) for own in held]
    for number, label in enumerate(labels.names):
        answers = [_YES_OR_NO[number in own] for own in numbers]
        yield Variable(f"{name} {label}", "category", _YES_OR_NO), answers


def _languages(rows: pa.Table, columns: Columns) -> Iterator[_Measure]:
    if columns.has_plain(LANGUAGE):
        tags = [tag.partition("-")[0] for tag in rows[LANGUAGE].to_pylist()]
        named = [tag if tag in _language_tags() or not tag else "other" for tag in tags]
        yield Variable(LANGUAGE, "category", _language_tags()), named


@cache
def _language_tags() -> tuple[str, ...]:
    """A public list, since a site does not say which ones it holds."""
    return (*sorted(t for t in map(str, babel.Locale("en").languages) if len(t) == 2), "other")
