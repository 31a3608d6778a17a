"""Builds the task that a recipe names."""

from dataclasses import replace
from importlib import import_module
from typing import Any

from fedloom.errors import InputError
from fedloom.recipe import SiteRecipe, TaskSettings
from fedloom.recipe.own_code import import_own
from tasks.base import Columns, Placement, Task


def build_task(recipe: SiteRecipe, placement: Placement | None = None) -> Task:
    task: Task = _task_class(recipe.task)(recipe, placement)
    return task


def columns_of(recipe: SiteRecipe) -> Columns:
    """Known without the model, so that a bad data file is refused before any download."""
    columns: Columns = _task_class(recipe.task).columns_for(recipe.task)
    if (subgroup := recipe.eval.subgroup) in (*columns.content, *columns.images):
        raise InputError(f"eval.subgroup: {subgroup!r} holds the rows' content, not their group.")
    if subgroup is None or subgroup in columns.names:
        return columns
    return replace(columns, optional=(*columns.optional, subgroup))  # a row may lack a value


def _task_class(settings: TaskSettings) -> Any:
    source, _, name = settings.traits.source.rpartition(":")
    if not settings.is_own:
        known = getattr(import_module(source), name)
        return known if isinstance(known, type) else known(settings)  # it depends on the model

    from tasks.classification.classifier import Classifier

    found = import_own("task.kind", settings.kind)
    if not (isinstance(found, type) and issubclass(found, Classifier)):
        raise InputError(
            f"task.kind: {name} must be a subclass of {Classifier.__module__}.Classifier."
        )
    if missing := sorted(found.__abstractmethods__):
        raise InputError(f"task.kind: {name} must define {' and '.join(missing)}.")
    return found
