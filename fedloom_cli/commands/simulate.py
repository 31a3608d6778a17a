"""fedloom simulate RECIPE"""

import sys
from argparse import Namespace

from fedloom.errors import InputError
from fedloom.recipe.loading import load_recipe
from fedloom.report.wording import printable
from fedloom_api.checks.dry_run import dry_run_simulation
from fedloom_api.launcher.display import open_display
from fedloom_api.launcher.supervisor import simulate
from server_app.outputs.folder import OutputFolder, fresh_output_path
from server_app.report.text import closing_text


def run(arguments: Namespace) -> None:
    recipe = load_recipe(arguments.recipe, arguments.set)
    if arguments.dry_run:
        print(printable(dry_run_simulation(recipe)))
        return
    if arguments.resume and not arguments.out:
        raise InputError("--resume needs --out, the folder of the job to continue.")
    output = OutputFolder(arguments.out or fresh_output_path(arguments.recipe))
    output.require_usable(arguments.resume)
    try:
        with open_display(live=not arguments.debug) as watcher:
            simulate(recipe, output.path, arguments.resume, watcher, arguments.debug)
    except KeyboardInterrupt:
        print(f"Interrupted. To continue, add: --out {output.path} --resume", file=sys.stderr)
        raise
    print(printable(closing_text(output)))
