"""A job whose sites are simulated on this machine."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid
from pyarrow import parquet

from fedloom.errors import InputError
from fedloom.messages import ModelDigests
from fedloom.recipe import Label, Recipe, SiteRecipe
from fedloom.storage.files import folder_name, replacing_folder
from fedloom.storage.site_folder import SiteFolder
from server_app.federation.copied_rows import deal_as_copied
from server_app.federation.known_patients import KnownPatients
from server_app.federation.partition_record import PartitionRecord
from server_app.federation.row_copies import quoting_logs, remove_row_copies
from server_app.federation.simulated_sites import (
    allot_rows,
    check_sites,
    deal_rows,
    write_site_files,
)
from server_app.rounds.lifecycle import OpenJob, open_job
from server_app.rounds.progress import Watcher
from server_app.rounds.resume import Identity
from server_app.transport.grid import SimulatedTransport
from tasks.base import Row, Task
from tasks.data.splitting.federated import FederatedData
from tasks.models.hub import ModelFiles


@contextmanager
def open_simulation(
    recipe: Recipe, out: Path, resume: bool, watcher: Watcher, first_rules: bool = False
) -> Iterator[OpenJob]:
    """A new job follows the `first_rules` only to be comparable with one that began under them."""

    def find_federation(saved: Identity | None) -> SimulatedFederation:
        return SimulatedFederation(recipe, out, saved.first_rules if saved else first_rules, saved)

    features = recipe.simulation.feature_cache
    if features and Path(features).is_relative_to(out.resolve()):
        raise InputError("simulation.feature_cache must be outside the output folder.")
    with open_job(recipe, out, resume, watcher, find_federation, first_rules) as job:
        assert isinstance(job.federation, SimulatedFederation)
        for warning in job.federation.for_the_screen:
            job.progress.warn(warning)
        yield replace(job, on_completed=partial(remove_row_copies, job.federation.root, job.name))


class SimulatedFederation:
    def __init__(
        self, recipe: Recipe, out: Path, first_rules: bool, saved: Identity | None
    ) -> None:
        if recipe.partition.column and recipe.partition.kind != "column" and not first_rules:
            raise InputError(
                f"partition.column names the sites, but partition.kind is {recipe.partition.kind}. "
                "Remove one of the two."
            )
        self._recipe = recipe
        self._first_rules = first_rules
        self.root = Path(recipe.simulation.site_root or out / "sites")
        self._dealt, self._fingerprint = self._deal(out, saved)
        self.sites = list(self._dealt.sites)
        # In a private job's outputs they would tell of the rows.
        found = check_sites(recipe, self._dealt)
        self.warnings, self.for_the_screen = ([], found) if recipe.privacy else (found, [])
        self._site_rows = allot_rows(recipe, self._dealt)
        self.model_folders: Mapping[str, Path] = {}
        self.hardware = recipe.simulation.hardware
        if recipe.simulation.ray_address != "local" and self.hardware.device == "cuda":
            # A cluster's GPUs may all be on other nodes.
            self.hardware = self.hardware.model_copy(update={"device": "auto"})
        self.folders = {site: SiteFolder(self.root / folder_name(site)) for site in self._site_rows}
        # An open job must go on, and an id's hash is as good as the id to anyone who can guess.
        compares = not (first_rules or self.root.resolve().is_relative_to(out.resolve()))
        patients = KnownPatients(recipe, self._dealt, self.root) if compares else None
        self._record = PartitionRecord(recipe, self._dealt, patients)
        if recipe.simulation.site_root and not self._dealt.copies:
            self._record.require_same(self.root)

    def describe(self) -> str:
        if self._recipe.privacy:
            return f"{len(self.sites)} sites"
        rows = sum(len(splits["train"]) for splits in self._dealt.sites.values())
        return f"{len(self.sites)} sites, {rows:,} training rows"

    def partition(self) -> dict[str, Any]:
        dealt = self._dealt
        planted = {"groups": dealt.groups} if dealt.groups else {}
        return {"fingerprint": self._fingerprint, "sites": dealt.composition()} | planted

    def label_set(self) -> list[Label]:
        return self._dealt.label_set()

    def real_rows(self) -> dict[str, list[Row]]:
        return self._dealt.pooled()

    def check(self, task: Task) -> None:
        task.check(self._dealt.language_set())

    def set_up(self, job: str, out: Path) -> None:
        if self._dealt.copies:
            self.for_the_screen.append(
                "data.path no longer gives the rows that the job began with: it has changed, or an "
                "upgrade has corrected how it is read. The job goes on with its own copies in "
                f"{self.root}, and removes them when it completes."
            )
        else:
            self._record.add_to(self.root)
            if self._first_rules:
                remove_row_copies(self.root, job)
            if not self._recipe.privacy:
                parquet.write_table(self._dealt.assignment(), out / "partition.parquet")
        if self._first_rules and (logs := quoting_logs(out / "sites")):
            self.for_the_screen.append(
                f"Errors from before the upgrade may quote rows, in {logs[0]} and in other logs "
                "and warnings of this job. Read them before you hand the folder on."
            )
        write_site_files(self._recipe, self._dealt, self.folders, job)
        self.routes = {
            site: {"folder": str(folder.root), "site_file": str(folder.site_file(job))}
            | self._site_rows[site].as_record()
            for site, folder in self.folders.items()
        }

    def told(self, recipe: Recipe) -> SiteRecipe:
        return recipe.for_sites()

    def digests(self, models: Mapping[str, ModelFiles]) -> dict[str, ModelDigests]:
        return {}

    def transport(self, grid: Grid) -> SimulatedTransport:
        return SimulatedTransport(grid, self.routes)

    def collect(self, job: str, sites: Sequence[str], target: Path) -> None:
        # These weights never travel. A simulation has every site's folder, so it can copy them.
        with replacing_folder(target) as folder:
            for site in sites:
                kept = self.folders[site]
                shutil.copytree(kept.predictor(job, target.name), folder / kept.root.name)

    def _deal(self, out: Path, saved: Identity | None) -> tuple[FederatedData, str]:
        """The rows, and the fingerprint by which a resumed job is known to have the same."""

        def as_copied() -> tuple[FederatedData, str] | None:
            copied = saved and deal_as_copied(self._recipe, saved, self.root, out)
            return (copied, saved.data) if saved and copied else None

        try:
            dealt = deal_rows(self._recipe, self._first_rules)
        except InputError:
            if found := as_copied():
                return found
            raise
        fingerprint = dealt.fingerprint()
        has_changed = saved is not None and saved.data != fingerprint
        return (as_copied() if has_changed else None) or (dealt, fingerprint)
