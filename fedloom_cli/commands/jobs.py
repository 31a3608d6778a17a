"""Commands that write a recipe, simulate it or a study of it, and judge the results."""

import json
from pathlib import Path
from typing import Any

from click import argument, command, option

import fedloom_api as api
from fedloom.report.wording import counted
from fedloom.runtime.extras import require_extras
from fedloom_cli.options import (
    PATH,
    POSITIVE,
    folder_argument,
    is_debugging,
    job_options,
    json_option,
    say,
    say_json,
    set_option,
    watching,
)

_SHOWN = 20  # of breaches, and of copied texts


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
@option("--compare", is_flag=True, help="also train each site alone, and all rows pooled")
def simulate(dry_run: bool, **given: Any) -> None:
    """Run a recipe with simulated sites."""
    if dry_run:
        say(api.dry_run(given["recipe"], given["overrides"]))
        return
    with watching() as watch:
        result = api.simulate(**given, watch=watch, debug=is_debugging())
    say(result)


@command()
@argument("study", type=PATH, metavar="STUDY.toml")
@option("--out", type=PATH, metavar="DIR", required=True, help="resumed if begun")
@option("--replicates", type=POSITIVE, metavar="N", help="in place of the file's")
@set_option
def study(**given: Any) -> None:
    """Compare methods over partitions and replicates."""
    with watching() as watch:
        result = api.run_study(**given, watch=watch, debug=is_debugging())
    say(result)
    if result.failed:
        raise api.JobError(
            f"{len(result.failed)} of {len(result.summary['cells'])} runs failed; summary.json "
            "says why. The same command tries them again."
        )


@command()
@argument("folders", type=PATH, nargs=-1, required=True, metavar="DIR...")
@option(
    "--baseline",
    metavar="NAME",
    help="a method of the study, a DIR's name, start or commonest (default: training alone, "
    "else the job without privacy, else a classifier's commonest label, else start)",
)
@option("--judge", "candidates", multiple=True, metavar="NAME", help="(default: all the others)")
@option("--score", metavar="NAME", help="(default: the job's main score)")
@option("--gate", "margin", type=float, metavar="MARGIN", help="exit with 1 if anyone loses more")
@option("--strict", is_flag=True, help="with --gate: go by the interval's worse end")
@option("--report", type=PATH, metavar="FILE", help="also write the verdict as a web page")
@json_option
def verdict(folders: tuple[Path, ...], as_json: bool, **question: Any) -> None:
    """Tell which sites and subgroups are better off. Give a study, or jobs of the same sites."""
    found = api.judge(*folders, **question)
    if as_json:
        say_json(found.as_dict())
    else:
        say(found)
    if found.breaches:
        more = len(found.breaches) - _SHOWN
        lines = found.breaches[:_SHOWN] + [f"and {more} more."] * (more > 0)
        closed = f"The gate is closed, at a margin of {found.margin:g}:"
        raise api.JobError("\n  ".join([closed, *lines]))
    if found.margin is not None and not as_json:
        say(f"The gate is open: nobody is worse off by more than {found.margin:g}.")


@command()
@folder_argument
@option("--kit", type=PATH, metavar="DIR", help="at a real site: its kit")
@set_option
@json_option
def evaluate(folder: Path, kit: Path | None, overrides: tuple[str, ...], as_json: bool) -> None:
    """Compare a job's synthetic text with real rows."""
    require_extras("fedloom evaluate", "synthetic-text")
    from fedloom_api.checks import synthetic_text
    from server_app.report.text import comparison

    found = synthetic_text.evaluate(folder, kit, overrides)
    if as_json:
        print(json.dumps(found, indent=2, ensure_ascii=False))
        return
    copies = found.pop("copied_texts")
    say(comparison(found).text(), "", "These figures are exact, and so not private.")
    if copies:
        say(f"{counted(len(copies), 'synthetic text')} with the words of a training row:")
        say(*(f"  {text}" for text in copies[:_SHOWN]))
    if len(copies) > _SHOWN:
        say("  (--json lists them all)")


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
