"""Picks a femam job's levels for a site that took no part in it."""

from collections.abc import Callable, Sequence
from pathlib import Path

from client_app.gate.site_file import load_site_file
from client_app.local.exact_scores import exact_scores
from client_app.local.real import RealLocalData
from client_app.methods.late_site import Choice, LateSite
from client_app.training.loop import measure_losses
from fedloom.errors import InputError
from fedloom.recipe import Hardware, Recipe, SiteRecipe
from fedloom.recipe.loading import load_recipe
from fedloom.scores.job import scores_of
from fedloom.storage.files import replacing_folder, require_empty
from fedloom_api.prediction.untrusted_folders import require_allowed, require_no_code_from
from server_app.outputs.folder import OutputFolder
from tasks.base import Placement
from tasks.data.reading import with_mapping
from tasks.data.sources import read_splits
from tasks.data.splitting.small_sites import split_one_site
from tasks.data.splitting.splits import SplitRows
from tasks.models.devices import place
from tasks.models.shared_levels import load_shared_levels
from tasks.predictor import save_predictor
from tasks.registry import build_task, columns_of


def adopt(
    folder: Path,
    out: Path,
    overrides: Sequence[str] = (),
    *,
    file: Path | None = None,
    kit: Path | None = None,
    train: bool = True,
    say: Callable[[str], None] = print,
) -> None:
    """Writes the site's predictor to `out`. Its rows are in `file`, or its `kit` names them."""
    if (file is None) == (kit is None):
        raise InputError("Give either --rows or --kit.")
    output = OutputFolder(folder)
    if output.read_summary()["status"] != "completed" or not output.levels.is_dir():
        raise InputError(f"{output.path} holds no finished femam job, and so no levels to pick.")
    require_empty(out)
    for override in overrides:
        if not override.strip().startswith(("data.", "method.", "train.", "eval.", "seed")):
            raise InputError(f"--set {override}: the levels fit only the job's own task and model.")
    # Nothing leaves this machine, so the rows are split as for a job without privacy.
    plain = load_recipe(output.recipe, overrides).model_copy(update={"privacy": None})
    recipe, placement, split = _own(plain, folder, file, kit)
    task = build_task(recipe, placement)
    rows = {name: task.encode(split.of(name)) for name in split.numbers}
    if not rows["validation"]:
        raise InputError(
            f"None of the {len(split.rows):,} rows is a validation row with one of the job's "
            "labels. That takes three groups or more, and a data.validation_share above 0."
        )

    site = LateSite(task, recipe, rows["validation"])
    say(f"Judging by {len(rows['validation']):,} validation rows.")
    for level, models in load_shared_levels(output.levels).items():
        if level == 1 and recipe.method.label_prior:
            models = [site.with_own_prior(model, rows["train"]) for model in models]
        choice = site.offer(models)
        cluster = f", cluster {choice.number}" if level > 1 else ""
        say(f"Level {level}{cluster}: {_outcome(choice)}")
    if rows["train"] and recipe.method.levels > 1 and train:
        say(f"Personal level: {_outcome(site.try_own_level(rows['train']))}")
    with replacing_folder(out) as draft:
        save_predictor(task, recipe, site.predictor, draft)
    if test := rows["test"][: recipe.eval.most_test_rows]:
        losses = measure_losses(task, site.predictor, test, recipe.train.micro_batch_tokens)
        values = {"loss": losses} | task.extra_scores(test)
        means = exact_scores(scores_of(recipe), values, range(len(test))).means
        shown = ", ".join(f"{name} {mean:.3f}" for name, mean in means.items())
        say(f"On {len(test):,} test rows: {shown}.")


def _own(
    recipe: Recipe, folder: Path, file: Path | None, kit: Path | None
) -> tuple[SiteRecipe, Placement, SplitRows]:
    if kit:
        local = RealLocalData(load_site_file(kit))
        told = recipe.without_simulation().as_told_to_real_sites()
        require_allowed(local.site, told.task, [told.task.model])
        return local.at_home(told), place(local.site), local.split(told, job=None)
    require_no_code_from(folder, recipe.task)
    columns = with_mapping(columns_of(recipe), recipe.data.columns, "data.columns")
    files = recipe.data.model_copy(update={"path": str(file), "test_path": None})
    split = split_one_site(read_splits(files, columns), columns, recipe)
    return recipe, place(Hardware()), split


def _outcome(choice: Choice) -> str:
    return f"loss {choice.loss:.3f}, {'kept' if choice.kept else 'not kept'}."
