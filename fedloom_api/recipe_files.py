"""Writes a built-in recipe as a file to edit, and a Flower app that runs it."""

from pathlib import Path

from fedloom.errors import InputError, suggestion
from fedloom.recipe.built_in import built_in_recipes


def write_recipe(name: str, out: Path | None = None, flower: bool = False) -> list[Path]:
    """Returns the new files. It overwrites none."""
    built_in = built_in_recipes()
    if name not in built_in:
        raise InputError(f"There is no built-in recipe {name!r}. {suggestion(name, built_in)}")
    target = out or Path(name.replace("/", "-") + ".toml")
    files = {target: built_in[name].read_bytes()}
    if flower:
        from fedloom_api.remote.bundle import flower_project  # it imports Flower

        if (project := target.with_name("pyproject.toml")).exists() or project == target:
            raise InputError(f"{project} is taken. Use --flower in a new folder.")
        # Absolute, since Flower's SuperLink stays in the folder where it was first started.
        config = {"recipe": str(target.absolute()), "out": "", "set": "", "resume": False}
        settings = {"fab-include": ["/pyproject.toml"], "config": config}  # and so no data
        files[project] = flower_project("fedloom-job", settings)
    for path, content in files.items():
        try:
            with path.open("xb") as file:
                file.write(content)
        except FileExistsError:
            raise InputError(f"{path} already exists. Choose another file with --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    return list(files)
