"""Builds the task that a recipe names."""

from fedloom.recipe import SiteRecipe
from tasks.base import Columns, Placement, Task
from tasks.instruction.task import InstructionTask

_TASKS = {"instruction": InstructionTask}


def build_task(recipe: SiteRecipe, placement: Placement | None = None) -> Task:
    return _TASKS[recipe.task.kind](recipe, placement)


def columns_of(recipe: SiteRecipe) -> Columns:
    """Known without the model, so that a bad data file is refused before any download."""
    return _TASKS[recipe.task.kind].columns
