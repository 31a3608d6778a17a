"""A job whose sites are simulated on this machine."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from pyarrow import parquet

from fedloom.files import replacing_folder
from fedloom.messages import ModelDigests
from fedloom.recipe import Label, Recipe, SiteRecipe
from fedloom.site_folder import SiteFolder
from server_app.courier import SimulationCourier
from server_app.lifecycle import OpenJob, open_job
from server_app.partition_record import PartitionRecord
from server_app.progress import Watcher
from server_app.simulated_sites import check_sites, set_up_sites
from tasks.base import Row, Task
from tasks.data.dealing import deal
from tasks.hub import ModelFiles
from tasks.registry import columns_of


def open_simulation(
    recipe: Recipe, out: Path, resume: bool, watcher: Watcher
) -> AbstractContextManager[OpenJob]:
    return open_job(recipe, out, resume, watcher, lambda saved_sites: SimulatedVenue(recipe))


class SimulatedVenue:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._dealt = deal(recipe, columns_of(recipe))
        self.sites = list(self._dealt.sites)
        self.warnings = self._dealt.warnings + check_sites(recipe, self._dealt)
        self.model_folders: Mapping[str, Path] = {}
        self.hardware = recipe.simulation.hardware
        if recipe.simulation.ray_address != "local" and self.hardware.device == "cuda":
            # A cluster's GPUs may all be on other nodes.
            self.hardware = self.hardware.model_copy(update={"device": "auto"})
        self.folders: dict[str, SiteFolder] = {}
        self._record = PartitionRecord(recipe, self._dealt)
        if recipe.simulation.site_root:
            self._record.require_same(Path(recipe.simulation.site_root))

    def describe(self) -> str:
        if self._recipe.privacy:
            return f"{len(self.sites)} sites"
        rows = sum(len(splits["train"]) for splits in self._dealt.sites.values())
        return f"{len(self.sites)} sites, {rows:,} training rows"

    def partition(self) -> dict[str, Any]:
        dealt = self._dealt
        planted = {"groups": dealt.groups} if dealt.groups else {}
        return {"fingerprint": dealt.fingerprint(), "sites": dealt.composition()} | planted

    def label_set(self) -> list[Label]:
        return self._dealt.label_set()

    def real_rows(self) -> dict[str, list[Row]]:
        return self._dealt.pooled()

    def check(self, task: Task) -> None:
        task.check(self._dealt.language_set())

    def set_up(self, job: str, out: Path) -> None:
        root = Path(self._recipe.simulation.site_root or out / "sites")
        self._record.add_to(root)
        self.folders = set_up_sites(self._recipe, self._dealt, root, job)
        if not self._recipe.privacy:
            parquet.write_table(self._dealt.assignment(), out / "partition.parquet")

    def told(self, recipe: Recipe) -> SiteRecipe:
        return recipe.for_sites()

    def digests(self, models: Mapping[str, ModelFiles]) -> dict[str, ModelDigests]:
        return {}

    def courier(self, grid: Grid) -> SimulationCourier:
        return SimulationCourier(grid, {site: folder.root for site, folder in self.folders.items()})

    def collect(self, job: str, sites: Sequence[str], target: Path) -> None:
        # These weights never travel. A simulation has every site's folder, so it can copy them.
        with replacing_folder(target) as folder:
            for site in sites:
                kept = self.folders[site]
                shutil.copytree(kept.predictor(job, target.name), folder / kept.root.name)
