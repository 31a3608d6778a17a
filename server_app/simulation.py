"""A simulated job from end to end: check the input, run the method, write the outputs."""

import secrets
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedloom.errors import InputError, JobError, first_line
from fedloom.files import replacing_folder
from fedloom.recipe import Recipe
from fedloom.seeds import derive_seed
from fedloom.site_folder import SiteFolder
from fedloom.tensors import Tensors
from server_app.checkpoint import Checkpoint, Record
from server_app.courier import SimulationCourier
from server_app.job import Job
from server_app.methods import Result, find_script
from server_app.outputs import OutputFolder
from server_app.progress import Progress, Watcher
from server_app.report.page import write_report
from server_app.resume import Identity, require_same_inputs, require_same_recipe
from server_app.simulated_sites import check_sites, set_up_sites
from server_app.summary import summarise, truncation_warnings
from tasks.base import Task
from tasks.data.dealing import deal
from tasks.hub import find_model
from tasks.registry import build_task, columns_of


@dataclass(frozen=True)
class Simulation:
    """A job whose input has been checked and whose output folder is claimed."""

    name: str
    recipe: Recipe
    task: Task
    start: Tensors
    sites: list[str]
    folders: dict[str, SiteFolder]
    warnings: list[str]
    output: OutputFolder
    checkpoint: Checkpoint
    progress: Progress

    def run(self, grid: Grid) -> None:
        courier = SimulationCourier(grid, {site: f.root for site, f in self.folders.items()})
        job = Job(
            self.name, self.recipe, self.sites, self.checkpoint, courier, self.progress, self._saved
        )
        try:
            with _disk_errors(self.output.path):
                result = find_script(self.recipe.method)(job, self.start)
                self._export(result)
                self.publish("completed", stopped_early=result.stopped_early)
                write_report(self.output)
        except Exception as error:
            with suppress(OSError, sqlite3.Error):  # the first error is the one to report
                self.publish("failed", error=str(error))
            raise

    def publish(self, status: str, **facts: Any) -> None:
        records = self.checkpoint.records()
        self.output.write_metrics(records)
        summary = summarise(self.recipe, self.sites, records, status, self.warnings)
        self.output.write_summary(summary | {"job": self.name} | facts)

    def _saved(self, records: list[Record]) -> None:
        self.publish("running")
        for warning in truncation_warnings(records):
            self.progress.warn(warning)

    def _export(self, result: Result) -> None:
        if not any(record.get("steps") for record in self.checkpoint.records()):
            raise JobError("No site trained in any round, so there is no result.")
        for name, adapter in result.adapters.items():
            with replacing_folder(self.output.path / name) as folder:
                self.task.export(adapter, folder)
        # These weights never travel. A simulation has every site's folder, so it can copy them.
        if result.kept_at_sites:
            with replacing_folder(self.output.path / "adapter") as folder:
                for site in result.kept_at_sites:
                    kept = self.folders[site]
                    shutil.copytree(kept.adapter(self.name), folder / kept.root.name)


@contextmanager
def open_simulation(
    given: Recipe, out: Path, resume: bool, watcher: Watcher
) -> Iterator[Simulation]:
    """Finds all bad input before a new output folder is made or an old one is changed."""
    output, progress = OutputFolder(out), Progress(watcher)
    output.require_usable(resume)
    with ExitStack() as held:

        def claim() -> Checkpoint:
            held.enter_context(output.locked())
            output.require_usable(resume)  # again: another process may have been faster
            return held.enter_context(closing(_open_checkpoint(output)))

        checkpoint = claim() if output.checkpoint.exists() else None
        values = checkpoint.identity() if checkpoint else None
        saved = Identity.model_validate(values) if values else None
        if saved:
            require_same_recipe(saved, given)

        dealt = deal(given, columns_of(given))
        warnings = dealt.warnings + check_sites(given, dealt)
        model = find_model(given.task.model, saved.revision if saved else given.task.revision)
        recipe = given.at_revision(model.revision)
        task = build_task(recipe)
        task.check(set(dealt.rows.unique("lang")))
        start = task.initial_weights(derive_seed(recipe.seed, "start"))
        name = saved.name if saved else f"job-{secrets.token_hex(8)}"
        identity = Identity(
            name=name,
            recipe=given,
            revision=model.revision,
            data=dealt.fingerprint(),
            model=model.fingerprint(),
        )
        if saved:
            require_same_inputs(saved, identity)

        with _disk_errors(out):
            if checkpoint is None:
                checkpoint = claim()
                if checkpoint.identity():
                    raise InputError(f"Another process has just started a job in {out}.")
            checkpoint.save_identity(identity.model_dump())
            root = Path(recipe.simulation.site_root or out / "sites")
            folders = set_up_sites(recipe, dealt, root, name)
            output.report.unlink(missing_ok=True)  # it would outlive the result that it shows
            output.write_recipe(recipe)
            output.write_partition({"fingerprint": identity.data, "sites": dealt.languages()})
            sites = list(dealt.sites)
            simulation = Simulation(
                name, recipe, task, start, sites, folders, warnings, output, checkpoint, progress
            )
            simulation.publish("running")

        rows = sum(len(splits["train"]) for splits in dealt.sites.values())
        progress.note(
            f"{'Resuming' if saved else 'Starting'} {recipe.method.name} on {recipe.task.model}: "
            f"{len(sites)} sites, {rows:,} training rows."
        )
        for warning in warnings:
            progress.warn(warning)
        yield simulation


def _open_checkpoint(output: OutputFolder) -> Checkpoint:
    try:
        return Checkpoint(output.checkpoint)
    except sqlite3.DatabaseError as error:
        raise InputError(f"Cannot open the checkpoint {output.checkpoint}: {error}.") from error


@contextmanager
def _disk_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise JobError(
            f"Cannot write the job's files for {out}: {first_line(error)}. Finished rounds are "
            "saved; fix the cause and resume."
        ) from error
