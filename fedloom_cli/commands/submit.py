"""fedloom submit RECIPE"""

import sys
from argparse import Namespace
from pathlib import Path

from fedloom.errors import InputError
from fedloom.recipe.loading import load_recipe
from fedloom.recipe.values import require_name
from fedloom.report.wording import printable
from fedloom_api.checks.dry_run import dry_run_submission
from fedloom_api.remote.bundle import job_config, start_run
from fedloom_api.remote.following import download, follow, require_own_folder
from fedloom_api.remote.operator import connect
from server_app.outputs.folder import OutputFolder, fresh_output_path
from server_app.report.text import closing_text


def run(arguments: Namespace) -> None:
    recipe = load_recipe(arguments.recipe, arguments.set)
    if arguments.dry_run:
        print(printable(dry_run_submission(recipe)))
        return
    name, out = _name_and_folder(arguments)
    with connect(arguments.kit) as operator:
        if operator.live_runs(name):
            raise InputError(f"The job {name} is running. Follow it with `fedloom fetch {name}`.")
        if operator.summary(name) and not arguments.resume:
            raise InputError(
                f"The coordinator already has a job {name}. Continue it with --resume, or choose "
                "another --name."
            )
        require_own_folder(operator, name, out)
        number = start_run(operator.control, job_config(name, recipe, arguments.resume))
        print(f"Submitted {name}. Each site uses its data set {recipe.data.name!r}.", flush=True)
        if not recipe.task.labels and (labels := recipe.without_simulation().task.labels):
            listed = ", ".join(map(str, labels))
            print(f"Sites use only rows with a label of {recipe.data.path}: {listed}.")
            print("If they hold other labels, stop the job and set task.labels.", flush=True)
        next_steps = f"Follow it with `fedloom fetch {name}`, or end it with `fedloom stop {name}`."
        try:
            follow(operator, number, until_claimed=arguments.detach)
        except KeyboardInterrupt:
            print(f"The job goes on at the coordinator. {next_steps}", file=sys.stderr)
            raise
        if arguments.detach:
            print(next_steps)
            return
        download(operator, name, out)
    print(printable(closing_text(OutputFolder(out))))


def _name_and_folder(arguments: Namespace) -> tuple[str, Path]:
    if arguments.resume and not (arguments.name or arguments.out):
        raise InputError("--resume needs the --name or the --out of the job to continue.")
    name = arguments.name or (arguments.out or fresh_output_path(arguments.recipe)).name
    try:
        return require_name(name), arguments.out or Path("runs", name).absolute()
    except ValueError as error:
        raise InputError(f"{error} Give the job a --name.") from None
