"""Writes the manual's tables of recipe keys from the schema. `make docs` runs it.

A key's text is the docstring under its field, or the field's `description`. Where the default in
the code only stands for "work it out", the text ends with "Default: …", which is shown instead.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedloom.recipe import Recipe

MARKER = "<!-- The rest is written by `make docs`, from the descriptions in fedloom/recipe. -->\n"

Schema = dict[str, Any]

_HEADER = "| Key | Values | Default | Meaning |\n|---|---|---|---|"
_TYPES = {
    "boolean": "true or false",
    "integer": "integer",
    "number": "number",
    "object": "table",
    "string": "text",
}
_BOUNDS = {"minimum": "≥", "exclusiveMinimum": ">", "maximum": "≤", "exclusiveMaximum": "<"}


def with_reference(page: str) -> str:
    """The page, with all that follows its marker written afresh."""
    return page[: page.index(MARKER)] + MARKER + "\n" + "\n\n".join(_blocks()) + "\n"


def _blocks() -> Iterator[str]:
    recipe = Recipe.model_json_schema()
    tables = {
        name: recipe["$defs"][option["$ref"].rpartition("/")[2]]
        for name, field in recipe["properties"].items()
        for option in _options(field)
        if "$ref" in option
    }
    loose = [name for name in recipe["properties"] if name not in tables]
    yield "\n".join([_HEADER, *(_row(recipe, name, name) for name in loose)])
    for table, schema in tables.items():
        yield f"### [{table}]"
        yield schema["description"]
        rows = (_row(schema, name, f"{table}.{name}") for name in schema["properties"])
        yield "\n".join([_HEADER, *rows])


def _row(table: Schema, name: str, key: str) -> str:
    field = table["properties"][name]
    if "description" not in field:
        raise ValueError(f"{key} has no description. Write one under its field in fedloom/recipe.")
    meaning, _, default = " ".join(field["description"].split()).partition(" Default: ")
    if not default:
        default = "required" if name in table.get("required", ()) else _shown(field.get("default"))
    cells = (f"`{key}`", _values(field), default.removesuffix("."), meaning.removesuffix("."))
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def _options(field: Schema) -> list[Schema]:
    """TOML has no null: there, one leaves the key out."""
    return [option for option in field.get("anyOf", [field]) if option.get("type") != "null"]


def _values(field: Schema) -> str:
    return " or ".join(map(_one_kind, _options(field)))


def _one_kind(option: Schema) -> str:
    if "enum" in option:
        return ", ".join(map(_shown, option["enum"]))
    if option["type"] == "array":
        items = _values(option["items"])
        return f"list of ({items})" if "anyOf" in option["items"] else f"list of {items}"
    bounds = [f"{sign} {_number(option[name])}" for name, sign in _BOUNDS.items() if name in option]
    return f"{_TYPES[option['type']]} {', '.join(bounds)}".strip()


def _shown(value: Any) -> str:
    match value:
        case bool():
            return str(value).lower()
        case int() | float():
            return _number(value)
        case str():
            return f"`{value}`"
        case [_, *_]:
            return ", ".join(map(_shown, value))
        case _:
            return "none"


def _number(value: float) -> str:
    return f"{value:.10g}".replace("e-0", "e-")


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_reference(path.read_text(encoding="utf-8")), encoding="utf-8")
