"""fedloom adopt DIR --out DIR"""

from argparse import Namespace
from collections.abc import Sequence
from statistics import fmean

from client_app.gate.site_file import load_site_file
from client_app.local import RealLocalData
from client_app.methods.late_site import Choice, LateSite
from client_app.training.loop import measure_losses
from fedloom.errors import InputError
from fedloom.recipe import Hardware, Recipe, SiteRecipe
from fedloom.recipe.loading import load_recipe
from fedloom.storage.files import replacing_folder, require_empty
from fedloom.tensors import Tensors
from fedloom_api.prediction.untrusted_folders import require_allowed, require_no_code_from
from server_app.outputs.folder import OutputFolder
from tasks.base import Example, Placement, Task
from tasks.data.reading import with_mapping
from tasks.data.sources import read_splits
from tasks.data.splitting.small_sites import split_one_site
from tasks.data.splitting.splits import SplitRows
from tasks.models.devices import place
from tasks.models.shared_levels import load_shared_levels
from tasks.predictor import save_predictor
from tasks.registry import build_task, columns_of


def run(arguments: Namespace) -> None:
    output = OutputFolder(arguments.folder)
    if output.read_summary()["status"] != "completed" or not output.levels.is_dir():
        raise InputError(f"{output.path} holds no finished femam job, and so no levels to pick.")
    require_empty(arguments.out)
    for override in arguments.set:
        if not override.strip().startswith(("data.", "method.", "train.", "eval.", "seed")):
            raise InputError(f"--set {override}: the levels fit only the job's own task and model.")
    # Nothing leaves this machine, so the rows are split as for a job without privacy.
    plain = load_recipe(output.recipe, arguments.set).model_copy(update={"privacy": None})
    recipe, placement, split = _own(plain, arguments)
    task = build_task(recipe, placement)
    rows = {name: task.encode(split.of(name)) for name in split.numbers}
    if not rows["validation"]:
        raise InputError(
            f"None of the {len(split.rows):,} rows is a validation row with one of the job's "
            "labels. That takes three groups or more, and a data.validation_share above 0."
        )

    site = LateSite(task, recipe, rows["validation"])
    print(f"Judging by {len(rows['validation']):,} validation rows.")
    for level, models in load_shared_levels(output.levels).items():
        choice = site.offer(models)
        _say(f"Level {level}" + (f", cluster {choice.number}" if level > 1 else ""), choice)
    if rows["train"] and recipe.method.levels > 1 and not arguments.no_training:
        _say("Personal level", site.offer([site.train_own_level(rows["train"])]))
    with replacing_folder(arguments.out) as folder:
        save_predictor(task, recipe, site.predictor, folder)
    if rows["test"]:
        print(_test_scores(task, recipe, site.predictor, rows["test"][: recipe.eval.test_rows]))
    print(f"Wrote {arguments.out}. Use it with `fedloom predict`.")


def _own(recipe: Recipe, arguments: Namespace) -> tuple[SiteRecipe, Placement, SplitRows]:
    if arguments.kit:
        local = RealLocalData(load_site_file(arguments.kit))
        told = recipe.without_simulation().as_told_to_real_sites()
        require_allowed(local.site, told.task, [told.task.model])
        return local.at_home(told), place(local.site), local.split(told, job=None)
    require_no_code_from(arguments.folder, recipe.task)
    columns = with_mapping(columns_of(recipe), recipe.data.columns, "data.columns")
    files = recipe.data.model_copy(update={"path": str(arguments.rows), "test_path": None})
    split = split_one_site(read_splits(files, columns), columns, recipe)
    return recipe, place(Hardware()), split


def _say(level: str, choice: Choice) -> None:
    print(f"{level}: loss {choice.loss:.3f}, {'kept' if choice.kept else 'not kept'}.", flush=True)


def _test_scores(task: Task, recipe: SiteRecipe, weights: Tensors, rows: Sequence[Example]) -> str:
    losses = measure_losses(task, weights, rows, recipe.train.micro_batch_tokens)
    scores = {"loss": losses} | task.extra_scores(rows)
    shown = ", ".join(f"{name} {fmean(values):.3f}" for name, values in scores.items())
    return f"On {len(rows):,} test rows: {shown}."
