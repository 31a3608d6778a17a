"""Runs a recipe, and reads a job's output folder."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe.loading import as_overrides, load_recipe, recipe_from
from fedloom_api.launcher import supervisor
from fedloom_api.predictors import Place, Predictor, absolute, load_predictor
from server_app.outputs.folder import OutputFolder, fresh_output_path
from server_app.rounds.progress import Watcher, print_event


@dataclass(frozen=True)
class Result:
    """A job's output folder. It is read on each use, so it can follow a running job."""

    path: Path

    @property
    def summary(self) -> dict[str, Any]:
        return OutputFolder(self.path).read_summary()

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """One record per stage, round and site."""
        return OutputFolder(self.path).read_metrics()

    @property
    def recipe(self) -> Recipe:
        return load_recipe(OutputFolder(self.path).recipe)

    def scores(self, moment: Literal["before", "after"] = "after") -> dict[str, dict[str, Any]]:
        """Test scores by site. A site that has given none is left out."""
        if moment not in ("before", "after"):
            raise InputError(f'Scores are from "before" or "after" the job, not {moment!r}.')
        found = {name: site[moment] for name, site in self.summary["sites"].items()}
        return {name: scores for name, scores in found.items() if set(scores.values()) - {None}}

    def predictor(self, site: str | None = None, *, model: Place | None = None) -> Predictor:
        return load_predictor(self.path, site, model=model)


def load_result(folder: Place) -> Result:
    path = absolute(folder)
    if "sites" not in OutputFolder(path).read_summary():
        raise InputError(f"{path} holds a study. Give one of the jobs' folders under its cells/.")
    return Result(path)


def simulate(
    recipe: Place | Mapping[str, Any],
    out: Place | None = None,
    overrides: Mapping[str, Any] | None = None,
    *,
    resume: bool = False,
    watch: Watcher | None = print_event,
) -> Result:
    """Does what `fedloom simulate` does, in a child process. Returns once the job is complete.

    `recipe` is a built-in name, a file or a dict. A dict and `overrides` have a recipe's dotted
    keys or its tables. `watch` is given each `Event`.
    """
    if resume and out is None:
        raise InputError("resume needs out, the folder of the job to continue.")
    if isinstance(out, Mapping):
        raise InputError("out is the output folder. Pass a dict of settings as overrides.")
    changes = _as_overrides(overrides or {}, "overrides")
    if isinstance(recipe, Mapping):
        name, settings = "job", recipe_from([*_as_overrides(recipe, "recipe"), *changes])
    elif isinstance(recipe, str | os.PathLike):
        name, settings = os.fspath(recipe), load_recipe(os.fspath(recipe), changes)
    else:
        raise InputError(
            f"recipe must be a built-in name, a file or a dict, not {type(recipe).__name__}."
        )
    path = fresh_output_path(name) if out is None else absolute(out)
    OutputFolder(path).require_usable(resume)
    supervisor.simulate(settings, path, resume, watch or (lambda event: None), debug=False)
    return Result(path)


def _as_overrides(table: Mapping[str, Any], argument: str) -> list[str]:
    if not isinstance(table, Mapping):
        raise InputError(f"{argument} must be a dict, not {type(table).__name__}.")
    try:
        return as_overrides(_plain(table), Path.cwd())
    except InputError as error:
        raise InputError(f"{argument}: {error}") from None


def _plain(value: Any, key: str = "") -> Any:
    """As a TOML file would hold it."""
    if isinstance(value, Mapping):
        return {str(name): _plain(v, f"{key}.{name}".lstrip(".")) for name, v in value.items()}
    if isinstance(value, os.PathLike):
        return str(absolute(value))
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, as from a sweep
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [_plain(item, key) for item in value]
    if not isinstance(value, str | int | float):
        raise InputError(f"{key} cannot be {value!r}, which a recipe cannot hold.")
    return value
