"""fedloom evaluate DIR"""

import json
from argparse import Namespace
from pathlib import Path

from client_app.premises import OwnPremises
from client_app.site_file import load_site_file
from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe_file import load_recipe
from fedloom.site_folder import SPLITS
from server_app.outputs import OutputFolder
from server_app.progress import counted, printable
from server_app.report.text import aligned, comparison
from tasks.base import Placement, Row
from tasks.data.dealing import deal
from tasks.data.reading import read_rows
from tasks.registry import columns_of
from tasks.synthesis.evaluation import Judge
from tasks.synthesis.word_classifier import TextReader

_COPIES_SHOWN = 20


def run(arguments: Namespace) -> None:
    output = OutputFolder(arguments.folder)
    if "synthetic" not in output.read_summary():
        raise InputError(f"{output.path} holds no finished job that made synthetic text.")
    recipe = load_recipe(output.recipe, arguments.set)
    rows, placement = _real_rows(recipe, arguments.kit)
    judge = Judge.of_rows(recipe, rows["train"], rows["test"], placement)
    reader = TextReader(recipe.task)
    synthetic, pool = (
        reader.encode(read_rows(str(path), columns_of(recipe)).to_list())
        for path in (output.synthetic, output.pool)
    )
    evaluation, copies = judge.compare(synthetic, pool), judge.copied_texts(synthetic)
    if arguments.json:
        print(json.dumps(evaluation | {"copied_texts": copies}, indent=2, ensure_ascii=False))
        return
    lines = [*aligned(comparison(evaluation)), "", "These figures are exact, and so not private."]
    if copies:
        lines.append(f"{counted(len(copies), 'synthetic text')} with the words of a training row:")
        lines += [f"  {text}" for text in copies[:_COPIES_SHOWN]]
        lines += ["  (--json lists them all)"] * (len(copies) > _COPIES_SHOWN)
    print(printable("\n".join(lines)))


def _real_rows(recipe: Recipe, kit: Path | None) -> tuple[dict[str, list[Row]], Placement]:
    if kit is not None:
        site = load_site_file(kit)
        split = OwnPremises(site).split(recipe)
        rows = {name: split.rows.select(split.numbers[name]).to_list() for name in SPLITS}
        return rows, Placement(site.device, site.model_folders)
    if recipe.data.path is None:
        raise InputError("This job ran on real sites. Run the command at one, with --kit.")
    return deal(recipe, columns_of(recipe)).pooled(), Placement()
