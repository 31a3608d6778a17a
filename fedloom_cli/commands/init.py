"""fedloom init NAME"""

from argparse import Namespace
from pathlib import Path

import recipes
from fedloom.errors import InputError, suggestion


def run(arguments: Namespace) -> None:
    built_in = recipes.built_in()
    name = arguments.name
    if name not in built_in:
        raise InputError(f"There is no built-in recipe {name!r}. {suggestion(name, built_in)}")
    target = arguments.out or Path(name.replace("/", "-") + ".toml")
    try:
        with target.open("xb") as file:
            file.write(built_in[name].read_bytes())
    except FileExistsError:
        raise InputError(f"{target} already exists. Choose another file with --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}.") from None
    print(f"Wrote {target}. Edit it, then run it with `fedloom simulate`.")
