"""What a simulation's recipe may leave to the shape of its first row."""

from contextlib import suppress
from typing import TypeVar

from fedloom.errors import InputError
from fedloom.recipe import SiteRecipe
from tasks.columns import Columns
from tasks.data.folders.parts import parts_of
from tasks.data.reading import records_of
from tasks.data.rows.cells import is_list
from tasks.data.rows.schema import Schema
from tasks.data.sources import Files

AnyRecipe = TypeVar("AnyRecipe", bound=SiteRecipe)


def as_the_rows_are(recipe: AnyRecipe, files: Files) -> AnyRecipe:
    task = recipe.task
    is_open = "multi_label" not in task.model_fields_set and not recipe.is_record
    if not (is_open and files.path and "task.multi_label" in task.traits.keys):
        return recipe
    is_image = task.kind == "image-classification"
    columns = Columns.labelled("image" if is_image else "text", task.label_columns, is_image)
    return (
        recipe.with_task(multi_label=True).load_own_code() if has_lists(files, columns) else recipe
    )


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
