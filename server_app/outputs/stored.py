"""A job as its output folder holds it. Reading one imports no code of one's own."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.scores.job import JobScores, recorded_scores
from server_app.outputs.folder import OutputFolder
from server_app.outputs.outcome import Outcome


@dataclass(frozen=True)
class StoredJob:
    output: OutputFolder

    @cached_property
    def recipe(self) -> Recipe:
        return load_recipe(self.output.recipe)

    @cached_property
    def summary(self) -> dict[str, Any]:
        return self.output.read_summary()

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return self.output.read_metrics()

    @cached_property
    def scores(self) -> JobScores:
        return recorded_scores(self.summary, self.recipe)

    @cached_property
    def outcome(self) -> Outcome:
        return Outcome(self.recipe, list(self.summary["sites"]), self.records, self.scores)
