"""Reads a TOML file into validated settings, and explains in plain words what is wrong with it."""

import tomllib
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

from pydantic import BaseModel, ValidationError, create_model
from pydantic_core import ErrorDetails

from fedloom.errors import InputError

Table = dict[str, Any]
Key = tuple[str, ...]
Settings = TypeVar("Settings", bound=BaseModel)


def read_toml(path: Path) -> Table:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def validated(
    schema: type[Settings], table: Table, subject: str, context: Table | None = None
) -> Settings:
    try:
        return schema.model_validate(table, context=context)
    except ValidationError as error:
        problems = "\n".join(f"  {_explain(schema, problem)}" for problem in error.errors())
        raise InputError(f"{subject} is not valid:\n{problems}") from None


def validated_table(schema: type[Settings], name: str, table: Table) -> Settings:
    """One table of a recipe, with the table's name before each key in an error."""
    found: Settings = getattr(validated(_holding(schema, name), {name: table}, "The recipe"), name)
    return found


@cache
def _holding(schema: type[BaseModel], name: str) -> type[BaseModel]:
    table: dict[str, Any] = {name: schema}
    return create_model("Recipe", **table)


def fields(schema: type[BaseModel], prefix: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Every key with its type. In a table of named tables, "*" stands for the name."""
    for name, field in schema.model_fields.items():
        key = (*prefix, name)
        yield key, field.annotation
        inner = (*key, "*") if get_origin(field.annotation) is dict else key
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, BaseModel):
                yield from fields(option, inner)


def _explain(schema: type[BaseModel], problem: ErrorDetails) -> str:
    place = tuple(str(part) for part in problem["loc"] if part != "[key]")
    key = ".".join(place)
    match problem["type"]:
        case "extra_forbidden":
            return f"{key}: unknown key. {_nearest_key(schema, place)}"
        case "missing":
            return f"{key}: this key is required."
        case "model_type" | "dict_type":
            return f"{key}: must be a table, as in [{key}]."
        case "value_error":
            reason = problem["msg"].removeprefix("Value error, ")
            return f"{key}: {reason}" if key else reason
        case _:
            return f"{key}: {problem['msg']}, not {problem['input']!r}."


def _nearest_key(schema: type[BaseModel], key: Key) -> str:
    def is_sibling(other: Key) -> bool:
        pairs = zip(other[:-1], key[:-1], strict=False)
        return len(other) == len(key) and all(theirs in (ours, "*") for theirs, ours in pairs)

    known = [candidate for candidate, _ in fields(schema)]
    siblings = [candidate[-1] for candidate in known if is_sibling(candidate)]
    misplaced = [candidate for candidate in known if candidate[-1] == key[-1]]
    abbreviated = [name for name in siblings if _initials(name) == key[-1]]
    if misplaced:
        return f"Did you mean {'.'.join(misplaced[0]).replace('*', 'NAME')}?"
    if nearest := abbreviated or get_close_matches(key[-1], siblings, n=1):
        return f"Did you mean {'.'.join((*key[:-1], nearest[0]))}?"
    return f"The keys here are: {', '.join(siblings)}." if siblings else ""


def _initials(name: str) -> str:
    return "".join(word[0] for word in name.split("_"))
