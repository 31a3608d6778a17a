"""A folder of trained weights that says itself how to use them."""

import json
from dataclasses import dataclass
from pathlib import Path

from fedloom.errors import InputError, first_line
from fedloom.recipe import SiteRecipe
from fedloom.recipe.wire_form import without_new_defaults
from fedloom.tensors import FEATURE_MEAN, Tensors, from_bytes
from fedloom.tensors.levels import stacked, unstacked
from fedloom.tensors.standardising import folded
from tasks.base import Task
from tasks.models.mixture import is_mixture

FORMAT = 1
DESCRIPTION = "predictor.json"


@dataclass(frozen=True)
class Predictor:
    recipe: SiteRecipe
    weights: Tensors


def save_predictor(task: Task, recipe: SiteRecipe, weights: Tensors, folder: Path) -> None:
    task.export(with_plain_head(task, weights), folder)
    tables = without_new_defaults(recipe, include={"task", "lora", "prompt"})
    tables["task"].pop("start_from", None)
    # With their defaults, which a later version of the task's code may change.
    tables["task"] |= task.settings.model_dump(mode="json", exclude_none=True)
    text = json.dumps({"format": FORMAT} | tables, indent=2, ensure_ascii=False)
    (folder / DESCRIPTION).write_text(text + "\n", encoding="utf-8")


def with_plain_head(task: Task, weights: Tensors) -> Tensors:
    """Other libraries know of no standardisation. They cannot load a mixture in any case."""
    if FEATURE_MEAN not in weights or is_mixture(weights):
        return weights
    (frozen, current), last = unstacked(weights), task.last_layer(weights)
    return stacked([folded(level, last) for level in frozen], folded(current, last))


def load_predictor(folder: Path) -> Predictor:
    try:
        tables = json.loads((folder / DESCRIPTION).read_text(encoding="utf-8"))
        if (found := tables.pop("format")) != FORMAT:
            raise InputError(
                f"{folder} has format {found}, and this Fedloom reads format {FORMAT}. Upgrade "
                "Fedloom to open it."
            )
        [path] = folder.glob("*.safetensors")
        return Predictor(SiteRecipe.model_validate(tables), from_bytes(path.read_bytes()))
    except (AttributeError, KeyError, OSError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read the predictor in {folder}: {first_line(error)}") from error
