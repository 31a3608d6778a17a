"""Reads the paths, recipes and overrides that a Python caller gives."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe.loading import as_overrides, load_recipe, recipe_from

StrPath = str | os.PathLike[str]
RecipeSource = StrPath | Mapping[str, Any]
Overrides = Mapping[str, Any] | Sequence[str] | None  # a dict, or lines as `--set` takes them


def absolute(path: StrPath) -> Path:
    return Path(path).expanduser().absolute()


def read_recipe(
    recipe: RecipeSource, out: StrPath | None, overrides: Overrides
) -> tuple[str, Recipe]:
    """Returns it with the name for a new folder."""
    if isinstance(out, Mapping):
        raise InputError("out is the output folder. Pass a dict of settings as overrides.")
    changes = override_lines(overrides)
    if isinstance(recipe, Mapping):
        return "job", recipe_from([*override_lines(recipe, "recipe"), *changes])
    if isinstance(recipe, str | os.PathLike):
        return os.fspath(recipe), load_recipe(os.fspath(recipe), changes)
    raise InputError(
        f"recipe must be a built-in name, a file or a dict, not {type(recipe).__name__}."
    )


def override_lines(given: Overrides, argument: str = "overrides") -> list[str]:
    if isinstance(given, list | tuple) and all(isinstance(line, str) for line in given):
        return list(given)
    if not isinstance(given, Mapping | None):
        raise InputError(f"{argument} must be a dict, not {type(given).__name__}.")
    try:
        return as_overrides(_plain(given or {}), Path.cwd())
    except InputError as error:
        raise InputError(f"{argument}: {error}") from None


def _plain(value: Any, key: str = "") -> Any:
    """As a TOML file would hold it."""
    if isinstance(value, Mapping):
        return {str(name): _plain(v, f"{key}.{name}".lstrip(".")) for name, v in value.items()}
    if isinstance(value, os.PathLike):
        return str(absolute(value))
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, as from a sweep
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if not isinstance(value, str | int | float):
        raise InputError(f"{key} cannot be {value!r}, which a recipe cannot hold.")
    return value
