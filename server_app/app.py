"""The Flower ServerApp, as `flwr run` starts it."""

import shlex
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedloom.errors import FedloomError, InputError
from fedloom.recipe_file import load_recipe
from server_app.outputs import fresh_output_path
from server_app.progress import print_event, printable
from server_app.report.text import closing_text
from server_app.simulation import open_simulation

app = ServerApp()

_RUN_CONFIG = {"recipe": str, "out": str, "set": str, "resume": bool}


@app.main()
def main(grid: Grid, context: Context) -> None:
    try:
        _run(grid, context)
    except FedloomError as error:
        print(printable(f"Error: {error}"), flush=True)
        raise  # Flower marks the run as failed only if this function raises


def _run(grid: Grid, context: Context) -> None:
    config = context.run_config
    for key, kind in _RUN_CONFIG.items():
        if not isinstance(config[key], kind):  # Flower does not check types
            raise InputError(f"--run-config: {key} must be a {kind.__name__}, not {config[key]!r}.")
    source = str(config["recipe"])
    recipe = load_recipe(source, shlex.split(str(config["set"])))
    out = Path(str(config["out"] or fresh_output_path(source))).expanduser().absolute()
    with open_simulation(recipe, out, bool(config["resume"]), print_event) as simulation:
        simulation.run(grid)
        print(printable(closing_text(simulation.output)), flush=True)
