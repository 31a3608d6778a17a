"""Finds a trained predictor in a job's output folder or in a site's state, and opens it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from client_app.gate.site_file import FILE_NAME, load_site_file
from fedloom.errors import InputError, suggestion
from fedloom.recipe.data import DataSettings
from fedloom.recipe.loading import load_recipe
from fedloom_api.prediction.untrusted_folders import require_no_code_from
from server_app.outputs.folder import OutputFolder
from tasks.predictor import DESCRIPTION, Predictor, load_predictor


def in_job(folder: Path, site: str | None, warn: Callable[[str], None]) -> Path:
    """`folder` may be the predictor's own already."""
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
        warn(f"the job is {status}; this is its earlier result.")
    own = {unquote(path.parent.name): path.parent for path in sorted(root.glob(f"*/{DESCRIPTION}"))}
    sites = own or dict.fromkeys(summary["sites"], root)
    if site is None and own:
        raise InputError(f"Each site has its own {name}. Add --site, one of: {', '.join(own)}.")
    if site is not None and site not in sites:
        raise InputError(f"There is no {name} for the site {site!r}. {suggestion(site, sites)}")
    return root if site is None else sites[site]


def job_data(predictor: Path) -> DataSettings:
    """The [data] of the job in whose output folder a predictor lies, if it does."""
    for folder in predictor.parents[:2]:  # a site's own is one level further down
        if (recipe := OutputFolder(folder).recipe).is_file() and _is_output(folder):
            return load_recipe(recipe).data
    return DataSettings()


def _is_output(folder: Path) -> bool:
    try:
        return "sites" in OutputFolder(folder).read_summary()
    except InputError:
        return False


def at_site(folder: Path, job: str | None) -> Path:
    """`folder` is a site's kit or its state. Without a job's name, the latest is taken."""
    state = load_site_file(folder).state if (folder / FILE_NAME).exists() else folder
    found = sorted(state.glob(f"jobs/*/[!.]*/{DESCRIPTION}"), key=lambda path: path.stat().st_mtime)
    kept = {path.parent.parent.name: path.parent for path in found}
    if not kept:
        raise InputError(
            f"{state} holds no predictor. A site keeps one at the end of a job whose method gives "
            "each site its own, such as femam."
        )
    job = job or list(kept)[-1]
    if job not in kept:
        raise InputError(f"The site kept no predictor from {job!r}. {suggestion(job, kept)}")
    return kept[job]


def open_predictor(folder: Path, within: Path, model: Path | None) -> Predictor:
    """`within` is the folder that the user named, and `model` where the base model now is."""
    predictor = load_predictor(folder)
    recipe = predictor.recipe
    require_no_code_from(within, recipe.task)
    if model is None:
        return predictor
    if not recipe.task.is_pretrained:
        raise InputError("This predictor was trained from scratch, and takes no base model.")
    moved = recipe.with_model_names(lambda name: str(model) if name == recipe.task.model else name)
    return replace(predictor, recipe=moved.at_revision(None))
