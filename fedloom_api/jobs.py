"""Runs a recipe, and reads a job's output folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import fedloom_api
from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.runtime.extras import require_extras
from fedloom_api.arguments import Overrides, RecipeSource, StrPath, absolute, read_recipe
from fedloom_api.launcher import supervisor
from server_app.outputs.folder import OutputFolder, fresh_output_path
from server_app.report.text import closing_text
from server_app.rounds.progress import Watcher, print_event


@dataclass(frozen=True)
class Result:
    """A job's output folder. It is read on each use, so it can follow a running job."""

    path: Path

    def __str__(self) -> str:
        return closing_text(OutputFolder(self.path))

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

    def predictor(
        self, site: str | None = None, *, model: StrPath | None = None
    ) -> "fedloom_api.Predictor":
        return fedloom_api.load_predictor(self.path, site, model=model)  # which imports torch


def load_result(folder: StrPath) -> Result:
    path = absolute(folder)
    if "sites" not in OutputFolder(path).read_summary():
        raise InputError(f"{path} holds a study. Give one of the jobs' folders under its cells/.")
    return Result(path)


def simulate(
    recipe: RecipeSource,
    out: StrPath | None = None,
    overrides: Overrides = None,
    *,
    resume: bool = False,
    watch: Watcher | None = print_event,
    debug: bool = False,
) -> Result:
    """Does what `fedloom simulate` does, in a child process. Returns once the job is complete.

    `recipe` is a built-in name, a file or a dict. A dict and `overrides` have a recipe's dotted
    keys or its tables. `watch` is given each `Event`.
    """
    if resume and out is None:
        raise InputError("--resume needs --out, the folder of the job to continue.")
    name, settings = read_recipe(recipe, out, overrides)
    path = fresh_output_path(name) if out is None else absolute(out)
    OutputFolder(path).require_usable(resume)
    supervisor.simulate(settings, path, resume, watch, debug)
    return Result(path)


def write_report(folder: StrPath) -> Path:
    """Rebuilds the report.html of a job or a study."""
    require_extras("The report", "report")
    from fedloom_api.studies.folder import StudyFolder
    from fedloom_api.studies.report.page import write_study_report
    from server_app.report.page import write_report as write_job_report

    output, study = OutputFolder(absolute(folder)), StudyFolder(absolute(folder))
    if study.holds_study():
        write_study_report(study)
    else:
        write_job_report(output)
    return output.report
