"""Reads a recipe from a file or a built-in name, with overrides and plain error messages."""

import os
import tomllib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import tomli_w

from fedloom.errors import InputError, suggestion
from fedloom.recipe import MODEL_KEYS, MethodSettings, Recipe
from fedloom.recipe.built_in import built_in_recipes
from fedloom.recipe.own_code import OWN_CODE_KEYS, is_import_path
from fedloom.recipe.task_kinds import UNTRAINED_MODELS
from fedloom.recipe.toml_file import Key, Table, fields, read_toml, validated
from fedloom.recipe.values import as_list

Differences = dict[str, tuple[Any, Any]]  # two recipes' values, by dotted key

DATA_ENDINGS = (".csv", ".json", ".jsonl", ".ndjson", ".parquet", ".tsv", ".txt", ".xlsm", ".xlsx")
CONLL_ENDINGS = (".conll", ".iob", ".iob2", ".bio")
BUILT_IN_DATA = "builtin:"

_PATHS = {("simulation", "site_root"), ("simulation", "feature_cache")}
_PATHS_OR_HUB_NAMES = {("data", "path"), ("data", "test_path"), ("task", "start_from"), *MODEL_KEYS}


def load_recipe(source: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Validates the recipe at `source` after applying `key=value` overrides."""
    path = find_recipe(source)
    table = read_toml(path)
    for key, value in list(leaves(table)):
        _assign(table, key, anchored(key, value, path.parent))
    return _overridden(table, overrides, f"The recipe {source}")


def recipe_from(overrides: Sequence[str]) -> Recipe:
    """The recipe that has nothing but these `key=value` settings."""
    return _overridden({}, overrides, "The recipe")


def _overridden(table: Table, overrides: Sequence[str], subject: str) -> Recipe:
    settings = [setting for override in overrides for setting in _parse_override(override)]
    keys = {key for key, _ in settings}
    if ("partition", "column") in keys and ("partition", "kind") not in keys:
        settings.append((("partition", "kind"), "column"))  # in place of the recipe's own
    if ("method", "name") in keys:
        _drop_own_settings(table, dict(settings)["method", "name"])
    for key, value in settings:
        _assign(table, key, anchored(key, value, Path.cwd()))
    return validated(Recipe, table, subject)


def _drop_own_settings(table: Table, name: Any) -> None:
    """So that `method.name` alone runs a baseline on the recipe of a method of one's own, too."""
    match table:
        case {"method": {"name": str(own)} as method} if is_import_path(own):
            if not is_import_path(str(name)):
                shared = MethodSettings.model_fields
                table["method"] = {key: value for key, value in method.items() if key in shared}


def as_overrides(table: Table, base: Path) -> list[str]:
    """The values of a table in a file in the folder `base`, as `--set` would give them."""
    overrides = []
    for parts, value in leaves(table):
        name = ".".join(parts)
        written = tomli_w.dumps({"value": anchored(tuple(name.split(".")), value, base)})
        overrides.append(name + written.removeprefix("value"))
    return overrides


def find_recipe(source: str | Path) -> Path:
    built_in = built_in_recipes()
    if str(source) in built_in:
        return built_in[str(source)]
    path = Path(source).expanduser()
    if not path.is_file():
        raise InputError(
            f"There is no recipe file or built-in recipe {str(source)!r}. "
            f"{suggestion(str(source), built_in)}"
        )
    return path.absolute()


def leaves(table: Table, prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every value of a nested table, with the key that leads to it."""
    for name, value in table.items():
        if isinstance(value, dict):
            yield from leaves(value, (*prefix, name))
        else:
            yield (*prefix, name), value


def differences(one: Recipe, other: Recipe) -> Differences:
    old, new = ({".".join(k): v for k, v in leaves(r.model_dump())} for r in (one, other))
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _parse_override(override: str) -> list[tuple[Key, Any]]:
    name, equals, text = (part.strip() for part in override.partition("="))
    key = tuple(name.split("."))
    if not equals or not all(key):
        raise InputError(f"The override {override!r} must look like method.rounds=5.")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text
    if key in _text_keys() and not isinstance(value, str | list | dict):
        value = text  # a folder called 2024 is a name, not a number
    return list(leaves(value, key)) if isinstance(value, dict) and value else [(key, value)]


def _assign(table: Table, key: Key, value: Any) -> None:
    for depth, name in enumerate(key[:-1], start=1):
        table = table.setdefault(name, {})
        if not isinstance(table, dict):
            raise InputError(f"Cannot set {'.'.join(key)}: {'.'.join(key[:depth])} is not a table.")
    table[key[-1]] = value


def anchored(key: Key, value: Any, base: Path) -> Any:
    """Makes a path absolute, since workers run in another folder. Hub names stay as they are."""
    if key in OWN_CODE_KEYS.values():
        is_list = key == OWN_CODE_KEYS["scores"] and isinstance(value, str)
        return _anchored_code(as_list(value) if is_list else value, base)
    if key[:2] == ("task", "site_models"):
        key = ("task", "model")
    if key not in _PATHS | _PATHS_OR_HUB_NAMES or not isinstance(value, str) or not value:
        return value
    if value.startswith(BUILT_IN_DATA) or (key in MODEL_KEYS and value in UNTRAINED_MODELS):
        return value
    path = base / os.path.expanduser(value)  # noqa: PTH111 (Path's raises for an unknown user)
    if key in _PATHS or path.exists() or not _could_be_hub_name(value):
        # A link's target may have no ending to tell its format, as in the hub's cache.
        return str(path.parent.resolve() / path.name if path.is_file() else path.resolve())
    return value


def _anchored_code(value: Any, base: Path) -> Any:
    if isinstance(value, list):
        return [_anchored_code(part, base) for part in value]
    if not isinstance(value, str) or ":" not in value:
        return value
    source, _, name = value.rpartition(":")
    file = base / f"{source.removesuffix('.py')}.py"
    return f"{file.resolve()}:{name}" if file.is_file() or source.endswith(".py") else value


def _could_be_hub_name(value: str) -> bool:
    return (
        not value.startswith(("/", ".", "~"))
        and not value.endswith("/")
        and value.count("/") <= 1
        and Path(value).suffix.lower() not in (*DATA_ENDINGS, *CONLL_ENDINGS, ".gz")
    )


def _text_keys() -> set[Key]:
    def is_text(annotation: Any) -> bool:
        # Optional text is Annotated[str, ...] | None.
        return annotation is str or any(get_args(a)[:1] == (str,) for a in get_args(annotation))

    return {key for key, annotation in fields(Recipe) if is_text(annotation)}
