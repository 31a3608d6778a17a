"""How a task would read a data file, and the file's problems."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedloom.recipe import SiteRecipe
from fedloom.recipe.data import DataSettings
from fedloom.recipe.loading import anchored
from fedloom.recipe.table import TABLE, variables_of
from fedloom.recipe.toml_file import validated
from tasks.data.first_row import as_the_rows_are
from tasks.data.reading import label_counts, with_mapping
from tasks.data.summary import DataSummary, count_tokens, summarise
from tasks.registry import build_task, columns_of


def check_data(data: Mapping[str, Any], task: Mapping[str, Any]) -> tuple[DataSummary, bool]:
    """Takes the keys of a recipe's two tables. Also returns whether the rows are of text."""
    table = {"model": "any-model", **_anchored("task", task)}  # the columns do not depend on it
    # A table is read as its description reads it, which needs no outcome.
    method = {"method": {"name": "statistics"}} if task.get("kind") == TABLE else {}
    recipe, notes = validated(SiteRecipe, {"task": table, **method}, "The task"), list[str]()
    files = validated(DataSettings, _anchored("data", data), "An option")
    recipe = as_the_rows_are(recipe, files, notes.append)
    columns = with_mapping(columns_of(recipe), data.get("columns", {}), "--column")
    found, rows = summarise(files, columns)
    found.notes += notes
    if columns.is_table:
        found.kinds = {one.name: list(one.levels) or one.kind for one in variables_of(recipe.task)}
    elif task.get("model") and found.rows and not columns.images:
        labels = sorted(label_counts(rows, columns))
        count_tokens(found, rows, build_task(recipe.with_labels(labels)))
    return found, not (columns.images or columns.is_table)


def _anchored(name: str, table: Mapping[str, Any]) -> dict[str, Any]:
    return {k: anchored((name, k), v, Path.cwd()) for k, v in table.items() if v is not None}
