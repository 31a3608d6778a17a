"""A job from end to end: check the input, run the method, write the outputs."""

import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from fedloom.errors import InputError, JobError, first_line, storable
from fedloom.masking.choice import is_masked
from fedloom.messages.masking import Masking
from fedloom.methods.base import resolved
from fedloom.privacy.budget import plan_budget
from fedloom.privacy.terms import Terms
from fedloom.recipe import Recipe
from fedloom.recipe.defaults import as_chosen_for, as_settings, choices_in, left_out, with_choices
from fedloom.recipe.seeds import derive_seed
from fedloom.recipe.table import TABLE, require_listed
from fedloom.runtime.allocator import keep_freed_memory
from fedloom.runtime.extras import extras_at_coordinator, require_extras
from fedloom.storage.files import replacing_folder
from fedloom.storage.site_folder import POOL
from fedloom.tensors import Tensors
from server_app.federation.base import Federation
from server_app.job import Job, Setting
from server_app.methods import Result
from server_app.methods.head import with_fitted_head
from server_app.methods.tables.survey import standardise
from server_app.outputs.folder import OutputFolder
from server_app.outputs.open_stage import note_event
from server_app.outputs.summary import summarise, truncation_warnings
from server_app.report.page import write_report
from server_app.rounds.checkpoint import Checkpoint, Record
from server_app.rounds.exchange import RequestBuilder
from server_app.rounds.participation import in_rounds, per_round, turns_of
from server_app.rounds.progress import Event, Progress, Watcher
from server_app.rounds.resume import (
    Identity,
    require_same_inputs,
    require_same_recipe,
    without_found_labels,
)
from server_app.transport.base import Transport
from tasks.base import Task
from tasks.models.devices import place
from tasks.models.facts import model_facts
from tasks.models.hub import find_model
from tasks.models.out_of_memory import is_out_of_memory
from tasks.models.start_from import Start
from tasks.predictor import save_predictor
from tasks.registry import build_task, columns_of

_FEW_RECORDS = 1000
_SUMMARY_TIME_SHARE = 0.01


@dataclass(frozen=True)
class OpenJob(Setting):
    """A job whose input has been checked and whose output folder is claimed."""

    start: Tensors
    on_completed: Callable[[], None] = lambda: None

    @property
    def name(self) -> str:
        return self.request_builder.job

    @property
    def sites(self) -> list[str]:
        return self.federation.sites

    def run(self, grid: Grid, on_saved: Callable[[], None] = lambda: None) -> None:
        self.run_with(self.federation.transport(grid), on_saved)

    def run_with(
        self, transport: Transport, on_saved: Callable[[], None] = lambda: None, report: bool = True
    ) -> None:
        keep_freed_memory()
        summary_due = 0.0

        def saved(records: list[Record]) -> None:
            nonlocal summary_due
            if (started := time.monotonic()) < summary_due:
                self.output.write_metrics(self.checkpoint.records())
            else:
                self.publish("running")
                # It goes through all records, so a long job can afford it only now and then.
                if len(self.checkpoint.records()) > _FEW_RECORDS:
                    summary_due = started + (time.monotonic() - started) / _SUMMARY_TIME_SHARE
            for warning in truncation_warnings(records):
                self.progress.warn(warning)
            on_saved()

        job = Job(self, transport, saved)
        try:
            with _disk_errors(self.output.path), _memory_errors(self.placement.device):
                if self.recipe.task.kind == TABLE and not self.recipe.method.traits.only_sums:
                    standardise(job)
                start = with_fitted_head(job, self.start)
                result = resolved(self.recipe.method.traits.run)(job, start)
                self._export(job, result)
                self.on_completed()
                self.publish(
                    "completed", job.warnings, stopped_early=result.stopped_early, **result.facts
                )
                if report:
                    write_report(self.output)
        except Exception as error:
            with suppress(OSError, sqlite3.Error):  # the first error is the one to report
                self.publish("failed", job.warnings, error=storable(error))
            raise

    def publish(self, status: str, warnings: Sequence[str] = (), **facts: Any) -> None:
        records = self.checkpoint.records()
        self.output.write_metrics(records)
        summary = summarise(
            self.recipe, self.sites, records, status, [*self.federation.warnings, *warnings]
        )
        if (method := self.recipe.method).is_own and method.traits.role != "federated":
            facts["role"] = method.traits.role  # for readers, which import no own code
        self.output.write_summary(summary | {"job": self.name} | facts)

    def _export(self, job: Job, result: Result) -> None:
        trains = result.rounds and self.recipe.plan().trains
        if trains and not any(record.get("steps") for record in self.checkpoint.records()):
            raise JobError("No site trained in any round, so there is no result.")
        name = self.recipe.task.result_name
        for folder_name, weights in ((name, result.shared), (f"last_{name}", result.last)):
            if weights is not None:
                with replacing_folder(self.output.path / folder_name) as folder:
                    save_predictor(job.task, job.recipe, weights, folder)
        if result.kept_at_sites:
            self.federation.collect(self.name, result.kept_at_sites, self.output.path / name)


@contextmanager
def open_job(
    given: Recipe,
    out: Path,
    resume: bool,
    watcher: Watcher,
    find_federation: Callable[[Identity | None], Federation],
    origin: Start | None = None,
    first_rules: bool = False,
) -> Iterator[OpenJob]:
    """Finds all bad input before a new output folder is made or an old one is changed.

    `find_federation` is given the job that is being resumed, if any.
    """
    output = OutputFolder(out)

    def watch(event: Event) -> None:
        note_event(output.open_stage, event)
        watcher(event)

    progress = Progress(watch)
    output.require_usable(resume)
    given.load_own_code()
    require_extras("This job's coordinator", *extras_at_coordinator(given))
    resolved(given.method.traits.run)  # it may fail to import
    with ExitStack() as held:

        def claim() -> Checkpoint:
            held.enter_context(output.locked())
            output.require_usable(resume)  # again: another process may have been faster
            held.callback(output.open_stage.unlink, missing_ok=True)
            return held.enter_context(closing(_open_checkpoint(output)))

        checkpoint = claim() if output.checkpoint.exists() else None
        values = checkpoint.identity() if checkpoint else None
        saved = Identity.model_validate(values) if values else None
        stated = given
        if saved:
            given = as_chosen_for(saved.recipe, given, saved.first_rules)
            if given.is_record and given.task.labels and not saved.recipe.task.labels:
                given = without_found_labels(given, find_federation(saved).label_set())
            require_same_recipe(saved, given)

        uses_model = given.method.traits.uses_model
        if given.task.kind == TABLE:
            require_listed(given.task, uses_model)
        if given.privacy:
            plan_budget(given, Terms())  # refuses an epsilon that is out of reach
        federation = find_federation(saved)
        sites, training = len(federation.sites), len(in_rounds(given, federation.sites, False))
        given.method.traits.check_sites(given.method, per_round(given, training), training)
        placement = replace(place(federation.hardware), model_folders=federation.model_folders)
        revision = saved.revision if saved else given.task.revision
        model = find_model(given.task.model, revision, folders=federation.model_folders)
        others = {
            site: find_model(name, key=f"task.site_models.{site}", folders=federation.model_folders)
            for site, name in given.task.site_models.items()
        }
        if not (saved or first_rules):
            facts = model_facts(given.at_revision(model.revision), placement)
            if columns_of(given).images and "task.window" in left_out(given):
                facts = replace(facts, window=federation.image_window())
            given = with_choices(given, facts)
        recipe = given.at_revision(model.revision)
        if recipe.task.traits.labelled and not recipe.task.labels:
            recipe = recipe.with_labels(federation.label_set()).load_own_code()
        by_default = federation.signed_roster() is not None
        if masked := saved.is_masked if saved else is_masked(recipe, sites, by_default):
            federation.check_masking()
        task = build_task(recipe, placement)
        first_rules = saved.first_rules if saved else first_rules
        start = _start(task, federation, origin, first_rules) if uses_model else {}
        name = saved.name if saved else f"job-{secrets.token_hex(8)}"
        partition = federation.partition()
        identity = Identity(
            name=name,
            recipe=given,
            revision=model.revision,
            sites=federation.sites,
            data=partition["fingerprint"],
            model="".join(files.fingerprint() for files in (model, *others.values())),
            first_rules=first_rules,
            is_masked=masked,
            start=origin.fingerprint if origin else None,
        )
        if saved:
            require_same_inputs(saved, identity)

        with _disk_errors(out):
            if checkpoint is None:
                checkpoint = claim()
                if checkpoint.identity():
                    raise InputError(f"Another process has just started a job in {out}.")
            checkpoint.save_identity(identity.model_dump())
            federation.set_up(name, out)
            output.report.unlink(missing_ok=True)  # it would outlive the result that it shows
            output.write_recipe(recipe)
            # Counts and a hash of the rows would undo privacy, or show small cells.
            output.write_partition(
                partition if uses_model and not recipe.privacy else {"sites": {}}
            )
            told = checkpoint.fix_wire_form(federation.told(recipe))
            models = dict.fromkeys(federation.sites, model) | others
            recipes = {POOL: told.for_site(POOL, 0)}
            recipes |= {site: told.for_site(site, n) for n, site in enumerate(federation.sites)}
            request_builder = RequestBuilder(
                name,
                recipes,
                federation.digests(models),
                turns_of(recipe, in_rounds(recipe, federation.sites, masked)),
                Masking(sites=federation.sites) if masked else None,
                recipe.federation.test_only,
            )
            job = OpenJob(
                request_builder,
                recipe,
                task,
                placement,
                federation,
                output,
                checkpoint,
                progress,
                start,
            )
            job.publish("running")

        progress.note(
            f"{'Resuming' if saved else 'Starting'} {recipe.method.name} on {recipe.task.model}: "
            f"{federation.describe()}{', under secure aggregation' * masked}."
        )
        if choices := "" if saved else as_settings(choices_in(given, stated)):
            progress.note(f"Chosen, as the recipe leaves them out: {choices}.")
        for warning in federation.warnings:
            progress.warn(warning)
        yield job


def _start(task: Task, federation: Federation, origin: Start | None, first_rules: bool) -> Tensors:
    federation.check(task)
    begin = getattr(task, "initial_weights_with_towers", None) if first_rules else None
    start = (begin or task.initial_weights)(derive_seed(task.recipe.seed, "start"))
    return origin.in_place_of(start, task.recipe) if origin else start


def _open_checkpoint(output: OutputFolder) -> Checkpoint:
    try:
        return Checkpoint(output.checkpoint)
    except sqlite3.DatabaseError as error:
        raise InputError(f"Cannot open the checkpoint {output.checkpoint}: {error}.") from error


@contextmanager
def _memory_errors(device: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise JobError(
            f"The coordinator ran out of memory on {device}. Finished work is saved. Resume the "
            "job, if need be on another device; simulated sites then no longer hold their models."
        ) from error


@contextmanager
def _disk_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        raise JobError(
            f"Cannot write the job's files for {out}: {first_line(error)}. Finished rounds are "
            "saved; fix the cause and resume."
        ) from error
