"""Commands that write a recipe, simulate it, and show its results."""

from pathlib import Path

from click import argument, command, option

import fedloom_api as api
from fedloom.report.wording import counted
from fedloom_cli.options import (
    PATH,
    folder_argument,
    if_interrupted,
    is_debugging,
    job_options,
    say,
)


@command()
@argument("name", help="a built-in recipe, such as multilingual")
@option("--out", type=PATH, metavar="FILE", help="where (default: NAME.toml)")
@option("--flower", is_flag=True, help="also write a pyproject.toml for `flwr run .`")
def init(name: str, out: Path | None, flower: bool) -> None:
    """Write a built-in recipe as a commented file."""
    from fedloom_api.recipe_files import write_recipe

    files = " and ".join(map(str, write_recipe(name, out, flower)))
    how = "`flwr run . --stream` in its folder" if flower else "`fedloom simulate`"
    say(f"Wrote {files}. Edit the recipe, then run it with {how}.")


@command()
@job_options
def simulate(
    recipe: str, out: Path | None, overrides: tuple[str, ...], resume: bool, dry_run: bool
) -> None:
    """Run a recipe with simulated sites."""
    from fedloom_cli.display import open_display
    from server_app.outputs.folder import OutputFolder, fresh_output_path
    from server_app.report.text import closing_text

    if dry_run:
        from fedloom.recipe.loading import load_recipe
        from fedloom_api.checks.dry_run import dry_run_simulation

        say(dry_run_simulation(load_recipe(recipe, overrides)))
        return
    if resume and not out:
        raise api.InputError("--resume needs --out, the folder of the job to continue.")
    out, debug = out or fresh_output_path(recipe), is_debugging()
    advice = f"Interrupted. To continue, add: --out {out} --resume"
    with if_interrupted(advice), open_display(live=not debug) as watch:
        api.simulate(recipe, out, overrides, resume=resume, watch=watch, debug=debug)
    say(closing_text(OutputFolder(out)))


@command()
@folder_argument
def report(folder: Path) -> None:
    """Rebuild the report.html of a job or a study."""
    say(f"Wrote {api.write_report(folder)}")


@command()
@folder_argument
@option("--tensorboard", type=PATH, metavar="LOGDIR")
@option("--mlflow", type=PATH, metavar="FILE", help="an SQLite tracking store")
@option("--follow", is_flag=True, help="keep copying until it ends")
def track(folder: Path, tensorboard: Path | None, mlflow: Path | None, follow: bool) -> None:
    """Copy a job's or a study's curves to TensorBoard or MLflow."""
    from fedloom_api.studies import tracking

    copied = tracking.track(folder, tensorboard, mlflow, follow)
    values = sum(map(len, copied.values()))
    say(f"Copied {counted(values, 'value')} of {counted(len(copied), 'job')}.")
