"""fedloom predict DIR …"""

import json
import sys
from argparse import Namespace
from pathlib import Path
from urllib.parse import unquote

import safetensors.torch
import torch

from fedloom.errors import InputError, suggestion
from fedloom.lora import is_b
from fedloom.recipe_file import load_recipe
from server_app.outputs import OutputFolder
from server_app.progress import printable
from tasks.adapters import WEIGHTS_FILE
from tasks.base import Columns
from tasks.data.languages import normalise_language
from tasks.data.reading import read_rows
from tasks.instruction.task import InstructionTask

_COLUMNS = Columns(required=("instruction",), optional=("input", "lang"), content=())


def run(arguments: Namespace) -> None:
    if (arguments.instruction is None) == (arguments.file is None):
        raise InputError("Give either an instruction or --file.")
    output = OutputFolder(arguments.folder)
    status = output.read_summary()["status"]
    if not (output.path / "adapter").is_dir():
        raise InputError(f"{output.path} has no adapter yet: its job is {status}. Resume it first.")
    if status != "completed":
        print(f"Warning: the job is {status}; this is its earlier result.", file=sys.stderr)
    weights = safetensors.torch.load_file(_adapter_folder(output, arguments.site) / WEIGHTS_FILE)
    if arguments.base:
        weights |= {name: torch.zeros_like(b) for name, b in weights.items() if is_b(name)}
    if arguments.file:
        rows = read_rows(str(arguments.file), _COLUMNS).to_list()
    else:
        language = normalise_language(arguments.lang)
        rows = [{"instruction": arguments.instruction, "input": arguments.input, "lang": language}]

    task = InstructionTask(load_recipe(output.recipe))
    task.load(weights, training=False)
    for row, response in zip(rows, task.respond(rows, arguments.max_new_tokens), strict=True):
        if arguments.file:
            print(json.dumps(row | {"prediction": response}, ensure_ascii=False))
        else:
            print(printable(response) if sys.stdout.isatty() else response)


def _adapter_folder(output: OutputFolder, site: str | None) -> Path:
    root = output.path / "adapter"
    own = {
        unquote(path.parent.name): path.parent for path in sorted(root.glob(f"*/{WEIGHTS_FILE}"))
    }
    sites = own or dict.fromkeys(output.read_summary()["sites"], root)
    if site is None and own:
        raise InputError(f"Each site has its own adapter. Add --site, one of: {', '.join(own)}.")
    if site is not None and site not in sites:
        raise InputError(f"There is no adapter for the site {site!r}. {suggestion(site, sites)}")
    return root if site is None else sites[site]
