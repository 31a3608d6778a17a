"""Compares a job's synthetic text with the real rows, where those are."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from client_app.gate.site_file import load_site_file
from client_app.local.real import RealLocalData
from fedloom.errors import InputError
from fedloom.recipe import Hardware, Recipe, public_name
from fedloom.recipe.loading import load_recipe
from fedloom.recipe.values import require_name
from fedloom_api.prediction.untrusted_folders import require_allowed
from server_app.federation.simulated_sites import partition_rows
from server_app.outputs.folder import OutputFolder
from server_app.rounds.checkpoint import Checkpoint
from server_app.rounds.resume import Identity
from tasks.data.sources import read_rows
from tasks.models.devices import place
from tasks.registry import columns_of
from tasks.synthesis.evaluation import Judge
from tasks.synthesis.word_classifier import WordClassifier


def evaluate(folder: Path, kit: Path | None, overrides: Sequence[str] = ()) -> dict[str, Any]:
    """The figures are exact, and so not private. A real site gives its `kit`."""
    output = OutputFolder(folder)
    if "synthetic" not in output.read_summary():
        raise InputError(f"{output.path} holds no finished job that made synthetic text.")
    recipe = load_recipe(output.recipe, overrides)
    if recipe.method.traits.needs != "codes":
        raise InputError(f"{output.recipe} is not that of a job that makes synthetic text.")
    overridden = {override.partition("=")[0].strip() for override in overrides}
    judge = _judge(recipe, output, kit, overridden)
    columns = columns_of(recipe).read_from(recipe.data.columns)
    reader = WordClassifier(recipe)
    synthetic, pool = (
        reader.encode(read_rows(str(path), columns).to_list())
        for path in (output.synthetic, output.pool)
    )
    return judge.compare(synthetic, pool) | {"copied_texts": judge.copied_texts(synthetic)}


def _judge(recipe: Recipe, output: OutputFolder, kit: Path | None, overridden: set[str]) -> Judge:
    if kit is None:
        if recipe.data.path is None:
            raise InputError("This job ran on real sites. Run the command at one, with --kit.")
        rows = partition_rows(recipe, _keeps_first_rules(output)).pooled()
        return Judge.of_rows(recipe, rows["train"], rows["test"], place(Hardware()))
    site = load_site_file(kit)
    models = {
        "synthesis.embedder": recipe.synthesis.embedder,
        "eval.classifier": recipe.eval.classifier,
        "eval.tagger": recipe.eval.tagger,
    }
    from_job = [public_name(name) for key, name in models.items() if name and key not in overridden]
    require_allowed(site, recipe.task, from_job)
    job = require_name(output.read_summary()["job"])  # it names a folder here
    folders, split = site.model_folders, RealLocalData(site).split(recipe, job)
    own = {models[key] for key in overridden & models.keys()}
    here = recipe.with_model_names(
        lambda name: name if name in own else str(folders.get(public_name(name), public_name(name)))
    )
    return Judge.of_rows(here, split.of("train"), split.of("test"), place(site))


def _keeps_first_rules(output: OutputFolder) -> bool:
    """Under other rules, rows that the generator learnt from would be taken for test rows."""
    if not output.checkpoint.exists():
        return False
    with closing(Checkpoint(output.checkpoint)) as checkpoint:
        return Identity.model_validate(checkpoint.identity()).first_rules
