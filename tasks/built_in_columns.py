"""The built-in tasks' columns. They stand apart so that reading a file imports no model's code."""

from fedloom.recipe import TaskSettings
from fedloom.recipe.table import TABLE, family_of, variables_of
from tasks.columns import Columns

INSTRUCTIONS = Columns(
    required=("instruction", "output"),
    optional=("input", "lang", "group"),
    content=("instruction", "input", "output"),
)
PAIRS = Columns(
    required=("prompt", "chosen", "rejected"),
    optional=("input", "lang", "group"),
    content=("prompt", "input", "chosen", "rejected"),
    shape="pairs",
)
ENTITIES = Columns.of(["text"], labels=["spans"]).in_shape("entities")

_FIXED = {"instruction": INSTRUCTIONS, "preference": PAIRS, "token-classification": ENTITIES}


def built_in_columns(task: TaskSettings) -> Columns:
    if task.kind in _FIXED:
        return _FIXED[task.kind]
    if task.kind == TABLE:
        labels = task.outcome if family_of(task) == "classes" else ()
        return Columns.of_table({one.name: one.kind for one in variables_of(task)}, labels)
    is_image = task.kind in ("image-classification", "vision-language")
    columns = Columns.labelled("image" if is_image else "text", task.label_columns, is_image)
    return columns.in_shape("label-lists") if task.multi_label else columns
