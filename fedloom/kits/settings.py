"""What the settings files of a federation's kits have in common."""

import os
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PlainValidator, ValidationInfo

from fedloom.errors import InputError
from fedloom.recipe.toml_file import Settings, read_toml, validated

_ADDRESS = re.compile(r"([A-Za-z0-9.-]+|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")


def _require_address(address: str) -> str:
    match = _ADDRESS.fullmatch(address)
    if not match or not 0 < int(match[2]) < 2**16:
        raise ValueError(f"{address!r} must be a host and port, as in fed.example.org:8443.")
    return address


def _beside_the_file(value: Any, info: ValidationInfo) -> Path:
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(f"must be a path in quotes, not {value!r}.")
    folder: Path = (info.context or {})["folder"]
    return folder / os.path.expanduser(value)  # noqa: PTH111 (Path's raises for an unknown user)


Address = Annotated[str, AfterValidator(_require_address)]
Port = Annotated[int, Field(gt=0, lt=2**16)]
KitPath = Annotated[Path, PlainValidator(_beside_the_file)]


def beside(name: str) -> Any:
    """The default of a `KitPath`."""
    return Field(default=name, validate_default=True)


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def kit_file(kit: Path, file_name: str) -> Path:
    """`kit` is the file or its folder."""
    return (kit / file_name if kit.is_dir() else kit).absolute()


def load_kit_file(schema: type[Settings], kit: Path, file_name: str) -> Settings:
    """Relative paths in the file start at its folder."""
    path = kit_file(kit, file_name)
    if not path.is_file():
        raise InputError(f"There is no {file_name} at {kit}. `fedloom provision` writes the kits.")
    return validated(schema, read_toml(path), str(path), {"folder": path.parent})
