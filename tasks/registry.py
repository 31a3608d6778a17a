"""Builds the task that a recipe names."""

from dataclasses import replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from fedloom.errors import InputError
from fedloom.recipe import SiteRecipe
from fedloom.recipe.own_code import import_own
from fedloom.recipe.task_kinds import own_task
from tasks.built_in_columns import built_in_columns
from tasks.columns import Columns

if TYPE_CHECKING:  # the columns of a built-in task need no torch
    from tasks.base import Placement, Task


def build_task(recipe: SiteRecipe, placement: "Placement | None" = None) -> "Task":
    """Imports a task of one's own, so a site must have found it in its list."""
    if recipe.task.is_own:
        import_own("task.kind", recipe.task.kind)
        found = own_task(recipe.task.kind)
    else:
        found = resolve_name(recipe.task.traits.source)
        found = found if isinstance(found, type) else found(recipe.task)  # it depends on the model
    task: Task = found(recipe, placement)
    return task


def columns_of(recipe: SiteRecipe) -> Columns:
    columns = build_task(recipe).columns if recipe.task.is_own else built_in_columns(recipe.task)
    subgroup = recipe.eval.subgroup
    if subgroup in columns.content and subgroup not in columns.numbers:
        raise InputError(f"eval.subgroup: {subgroup!r} holds the rows' content, not their group.")
    if subgroup is None or subgroup in columns.names:
        return columns
    return replace(columns, optional=(*columns.optional, subgroup))  # a row may lack a value
