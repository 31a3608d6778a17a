"""Tasks, scores and methods from outside the package, which a recipe names as `module:Name`.

Validating a recipe never imports them: whoever is about to run it calls `load_own_code`. A real
site does so only after it has found every name, whole, in its own lists, which can hold no path.
"""

import re
import sys
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, TypeVar

from pydantic import ConfigDict, Field, JsonValue, ValidationError, model_validator
from pydantic_core import InitErrorDetails

from fedloom.errors import InputError, first_line
from fedloom.recipe.toml_file import validated_table
from fedloom.recipe.values import Section

INSTALLED_NAME = r"^[\w.]+:\w+$"

# The recipe keys that can name own code, by the list in a site's [allow] table that must have it.
OWN_CODE_KEYS = {
    "methods": ("method", "name"),
    "tasks": ("task", "kind"),
    "scores": ("eval", "metrics"),
}

_IMPORT_PATH = re.compile(r"([\w.]{1,200}|.{1,1000}\.py):\w{1,200}")
_imported: dict[str, Any] = {}

Declared = TypeVar("Declared", bound=Section)


class OpenSection(Section):
    """A table whose `naming_key` may name own code, which then adds keys of its own."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, JsonValue] = Field(init=False)

    naming_key: ClassVar[tuple[str, str]]  # one of OWN_CODE_KEYS

    @model_validator(mode="before")
    @classmethod
    def _only_own_code_adds_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        is_open = cls.takes_own_keys(str(table.get(cls.naming_key[1])))
        if unknown := [
            InitErrorDetails(type="extra_forbidden", loc=(key,), input=table[key])
            for key in table
            if key not in cls.model_fields and (not is_open or hasattr(cls, key))
        ]:
            raise ValidationError.from_exception_data(cls.__name__, unknown)
        return table

    @classmethod
    def takes_own_keys(cls, name: str) -> bool:
        return is_import_path(name)

    @property
    def is_own(self) -> bool:
        return is_import_path(getattr(self, self.naming_key[1]))

    def own_settings(self, schema: type[Declared]) -> Declared:
        """The keys that `schema` declares, with its defaults. Any other added key is an error."""
        fields = type(self).model_fields
        for key, field in schema.model_fields.items():
            # A key of the table itself always has a value, so another default would never apply.
            if fields[key].default != field.default if key in fields else hasattr(type(self), key):
                raise InputError(
                    f"{getattr(self, self.naming_key[1])} declares the setting {key!r}, a name "
                    f"that [{self.naming_key[0]}] already uses. Choose another."
                )
        values = {key: getattr(self, key) for key in schema.model_fields if key in fields}
        return validated_table(schema, self.naming_key[0], values | self.__pydantic_extra__)


def is_import_path(name: str) -> bool:
    return bool(_IMPORT_PATH.fullmatch(name))


def as_installed(name: str) -> str:
    """For other machines, which import a file from wherever they keep it."""
    source, _, attribute = name.rpartition(":")
    return f"{Path(source).stem}:{attribute}" if source.endswith(".py") else name


def import_own(key: str, name: str) -> Any:
    """`key` is the recipe key that gave the name."""
    source, _, attribute = name.rpartition(":")
    try:
        module = _from_file(source) if source.endswith(".py") else import_module(source)
        _imported[name] = getattr(module, attribute)
    except Exception as error:  # it is the user's code, and may raise anything
        raise InputError(
            f"{key}: cannot import {name}: {type(error).__name__}: {first_line(error)}"
        ) from error
    return _imported[name]


def is_imported(name: str) -> bool:
    return name in _imported


def imported(name: str) -> Any:
    """Never imports, so a look-up cannot run code that nobody has allowed."""
    if name not in _imported:
        raise RuntimeError(f"{name} is used before the recipe's load_own_code() was called.")
    return _imported[name]


@cache
def _from_file(path: str) -> ModuleType:
    spec = spec_from_file_location(f"own_code_{Path(path).stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)  # dataclasses look it up there
    spec.loader.exec_module(module)
    return module
