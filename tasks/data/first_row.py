"""What a simulation's recipe may leave to the shape of its rows."""

from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from fedloom.errors import InputError
from fedloom.recipe import Recipe, SiteRecipe
from fedloom.recipe.table import TABLE, require_listed
from fedloom.recipe.toml_file import validated
from tasks.built_in_columns import built_in_columns
from tasks.columns import Columns
from tasks.data.folders.parts import parts_of
from tasks.data.reading import records_of
from tasks.data.rows.cells import is_list
from tasks.data.rows.schema import Schema
from tasks.data.sources import Files
from tasks.data.tables.found_columns import found_settings

AnyRecipe = TypeVar("AnyRecipe", bound=SiteRecipe)


def as_the_rows_are(
    recipe: AnyRecipe, files: Files, warn: Callable[[str], None] = lambda text: None
) -> AnyRecipe:
    task = recipe.task
    if task.kind == TABLE:
        return recipe if recipe.is_record or task.start_from else _with_columns(recipe, files, warn)
    is_open = "multi_label" not in task.model_fields_set and not recipe.is_record
    if not (is_open and files.path and "task.multi_label" in task.traits.keys):
        return recipe
    columns = built_in_columns(task)
    return (
        recipe.with_task(multi_label=True).load_own_code() if has_lists(files, columns) else recipe
    )


def _with_columns(recipe: AnyRecipe, files: Files, warn: Callable[[str], None]) -> AnyRecipe:
    site = recipe.partition.column if isinstance(recipe, Recipe) else None
    others = [name for name in (site, recipe.privacy.unit if recipe.privacy else None) if name]
    is_fitted = recipe.method.traits.uses_model
    if is_fitted and not recipe.task.outcome:
        require_listed(recipe.task, is_fitted)
    tables = recipe.model_dump(exclude_unset=True)
    tables["task"] |= found_settings(recipe.task, files, others, is_fitted, warn)
    return validated(type(recipe), tables, "With the table's columns, the recipe").load_own_code()


def has_lists(files: Files, columns: Columns) -> bool:
    """In its one column of labels."""
    schema = Schema(columns.in_shape("label-lists").read_from(files.columns), files.encoding)
    with suppress(InputError, StopIteration):  # reading it all will name the cause
        _, record = next(records_of(parts_of(str(files.path), schema)[0], schema, []))
        if isinstance(record, dict) and len(columns.labels) == 1:
            return any(
                is_list(record[n]) for n in schema.sources(record).get(columns.labels[0], ())
            )
    return False
