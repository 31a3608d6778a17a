"""Where a job's sites are: simulated on this machine, or real. All else is the same for both."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from flwr.serverapp import Grid

from fedloom.messages import ModelDigests
from fedloom.recipe import Hardware, Label, Recipe, SiteRecipe
from server_app.transport.grid import Transport
from tasks.base import Row, Task
from tasks.models.hub import ModelFiles


class Federation(Protocol):
    sites: list[str]
    warnings: list[str]
    model_folders: Mapping[str, Path]
    hardware: Hardware  # the coordinator's own

    def describe(self) -> str:
        """The sites in a few words."""

    def partition(self) -> dict[str, Any]:
        """The content of partition.json, with a `fingerprint` that a resumed job must match."""

    def label_set(self) -> list[Label]:
        """For a recipe that lists no labels."""

    def real_rows(self) -> dict[str, list[Row]] | None:
        """All sites' rows by split, which only a simulation has."""

    def check(self, task: Task) -> None: ...

    def set_up(self, job: str, out: Path) -> None: ...

    def told(self, recipe: Recipe) -> SiteRecipe:
        """As much of the recipe as sites are sent."""

    def digests(self, models: Mapping[str, ModelFiles]) -> dict[str, ModelDigests]:
        """Those that each site's own copy of its model must have."""

    def transport(self, grid: Grid) -> Transport: ...

    def collect(self, job: str, sites: Sequence[str], target: Path) -> None:
        """Copies the predictors that sites kept for themselves, if they are within reach."""
