"""Tasks and methods from outside the package, which a recipe names as `module:Class`.

Checking a recipe never imports them. A real site does so only after its policy has matched the
whole name against its own list, which can hold no path.
"""

import re
import sys
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from fedloom.errors import InputError, first_line

INSTALLED_NAME = r"^[\w.]+:\w+$"

_IMPORT_PATH = re.compile(r"([\w.]{1,200}|.{1,1000}\.py):\w{1,200}")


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
        return getattr(module, attribute)
    except Exception as error:  # it is the user's code, and may raise anything
        raise InputError(
            f"{key}: cannot import {name}: {type(error).__name__}: {first_line(error)}"
        ) from error


def import_own_method(name: str) -> Any:
    found = import_own("method.name", name)
    if not (callable(getattr(found, "run", None)) and type(getattr(found, "actions", 0)) is dict):
        raise InputError(
            f"method.name: {name} must have a static method run(job, start) for the coordinator, "
            "and a dict of actions for the sites."
        )
    return found


@cache
def _from_file(path: str) -> ModuleType:
    spec = spec_from_file_location(f"own_code_{Path(path).stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)  # dataclasses look it up there
    spec.loader.exec_module(module)
    return module
