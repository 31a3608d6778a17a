"""fedloom predict DIR …"""

import json
import sys
from argparse import Namespace
from pathlib import Path
from urllib.parse import unquote

from fedloom.errors import InputError, suggestion
from fedloom.recipe_file import load_recipe
from fedloom_cli.foreign import require_no_code_from
from fedloom_cli.prediction import predict
from server_app.outputs import OutputFolder
from server_app.progress import printable
from tasks.predictor import DESCRIPTION, load_predictor


def run(arguments: Namespace) -> None:
    if (arguments.instruction is None) == (arguments.file is None):
        raise InputError("Give either an instruction (or a text, image or label) or --file.")
    predictor = load_predictor(_predictor_folder(arguments.folder, arguments.site))
    require_no_code_from(arguments.folder, predictor.recipe.task)
    for line in predict(predictor, arguments):
        if arguments.file:
            print(json.dumps(line, ensure_ascii=False))
        else:
            print(printable(line["prediction"]) if sys.stdout.isatty() else line["prediction"])


def _predictor_folder(folder: Path, site: str | None) -> Path:
    if (folder / DESCRIPTION).exists():
        return folder
    output = OutputFolder(folder)
    summary, name = output.read_summary(), load_recipe(output.recipe).task.result_name
    root, status = output.path / name, summary["status"]
    if not root.is_dir() and status == "completed":
        raise InputError(
            f"{output.path} has no {name}. If each site kept its own, run `fedloom export` there."
        )
    if not root.is_dir():
        raise InputError(f"{output.path} has no {name} yet: its job is {status}. Resume it first.")
    if status != "completed":
        print(f"Warning: the job is {status}; this is its earlier result.", file=sys.stderr)
    own = {unquote(path.parent.name): path.parent for path in sorted(root.glob(f"*/{DESCRIPTION}"))}
    sites = own or dict.fromkeys(summary["sites"], root)
    if site is None and own:
        raise InputError(f"Each site has its own {name}. Add --site, one of: {', '.join(own)}.")
    if site is not None and site not in sites:
        raise InputError(f"There is no {name} for the site {site!r}. {suggestion(site, sites)}")
    return root if site is None else sites[site]
