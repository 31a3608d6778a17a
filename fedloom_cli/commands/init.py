"""fedloom init NAME"""

from argparse import Namespace
from pathlib import Path

import tomli_w

from fedloom import __version__
from fedloom.errors import InputError, suggestion
from fedloom.recipe.built_in import built_in_recipes


def run(arguments: Namespace) -> None:
    built_in = built_in_recipes()
    name = arguments.name
    if name not in built_in:
        raise InputError(f"There is no built-in recipe {name!r}. {suggestion(name, built_in)}")
    target = arguments.out or Path(name.replace("/", "-") + ".toml")
    files = {target: built_in[name].read_bytes()}
    if arguments.flower:
        if (project := target.with_name("pyproject.toml")).exists() or project == target:
            raise InputError(f"{project} is taken. Use --flower in a new folder.")
        files[project] = _flower_app(target.absolute())
    for path, content in files.items():
        _create(path, content)
    how = "`flwr run . --stream` in its folder" if arguments.flower else "`fedloom simulate`"
    print(f"Wrote {' and '.join(map(str, files))}. Edit the recipe, then run it with {how}.")


def _flower_app(recipe: Path) -> bytes:
    """It names the installed apps, and its bundle holds no other file, and so no data."""
    app = {
        "publisher": "fedloom",
        "fab-include": ["/pyproject.toml"],
        "components": {"serverapp": "server_app.app:app", "clientapp": "client_app.app:app"},
        # Absolute, since Flower's SuperLink stays in the folder where it was first started.
        "config": {"recipe": str(recipe), "out": "", "set": "", "resume": False},
    }
    project = {"name": "fedloom-job", "version": __version__, "description": "A Fedloom job"}
    return tomli_w.dumps({"project": project, "tool": {"flwr": {"app": app}}}).encode()


def _create(path: Path, content: bytes) -> None:
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        raise InputError(f"{path} already exists. Choose another file with --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
