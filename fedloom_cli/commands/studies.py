"""Commands that compare methods, sites, and synthetic text with real rows."""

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
    if_interrupted,
    is_debugging,
    json_option,
    say,
    say_json,
    set_option,
)

_SHOWN = 20  # of breaches, and of copied texts


@command()
@argument("file", type=PATH, metavar="STUDY.toml")
@option("--out", type=PATH, metavar="DIR", required=True, help="resumed if begun")
@option("--replicates", type=POSITIVE, metavar="N", help="in place of the file's")
@set_option
def study(file: Path, out: Path, replicates: int | None, overrides: tuple[str, ...]) -> None:
    """Compare methods over partitions and replicates."""
    from fedloom_api.studies.runner import HOW_TO_RESUME
    from fedloom_api.studies.text import closing_text
    from fedloom_cli.display import open_display

    advice, debug = f"Interrupted. Finished rounds are saved; {HOW_TO_RESUME}.", is_debugging()
    with if_interrupted(advice), open_display(live=not debug) as watch:
        ran = api.run_study(file, out, overrides, replicates=replicates, watch=watch, debug=debug)
    say(closing_text(ran.summary), "", f"Results: {out}/results.csv", f"Report:  {out}/report.html")
    if ran.failed:
        raise api.JobError(
            f"{len(ran.failed)} of {len(ran.summary['cells'])} runs failed; summary.json says why. "
            "The same command tries them again."
        )


@command()
@argument(
    "folders",
    type=PATH,
    nargs=-1,
    required=True,
    metavar="DIR...",
    help="a study, or jobs of the same sites",
)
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
    """Tell which sites and subgroups are better off."""
    found = api.judge(*folders, **question)
    if as_json:
        say_json(found.as_dict())
    else:
        say(str(found))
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
