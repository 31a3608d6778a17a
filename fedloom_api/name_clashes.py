"""Some of Fedloom's packages have common names, and Python looks beside a user's script first."""

import sys
import warnings
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from pathlib import Path


def prefer_own_packages() -> None:
    root = str(Path(__file__).parents[1])
    for name in ("client_app", "server_app", "strategies", "tasks"):
        found, own = find_spec(name), PathFinder.find_spec(name, [root])
        if not (found and own and own.loader) or _is_fedlooms(found.origin):
            continue
        other = found.origin or next(iter(found.submodule_search_locations or [name]))
        clash = f"{other} has the name of Fedloom's package {name!r}"
        if name in sys.modules:
            raise ImportError(f"{clash}, and Python cannot hold both. Rename it.", path=other)
        if found.origin:  # and not a folder of data
            warnings.warn(f"{clash}. If you want to import it too, rename it.", stacklevel=3)
        sys.modules[name] = module_from_spec(own)
        own.loader.exec_module(sys.modules[name])


def _is_fedlooms(origin: str | None) -> bool:
    """Of any copy: under `flwr run`, the app's bundle holds one."""
    path = Path(origin or "")
    return path.name == "__init__.py" and (path.parents[1] / "fedloom" / "errors.py").is_file()
