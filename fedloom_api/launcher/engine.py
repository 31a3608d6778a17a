"""The child's side of a simulation: checks the input, then runs the job on Flower's engine."""

import gc
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from client_app.app import app as client_app
from fedloom.recipe import Recipe
from fedloom.tensors import byte_size
from fedloom_api.launcher.child import reporting_errors
from fedloom_api.launcher.direct import DirectTransport
from fedloom_api.launcher.pool import Machine, Pool
from fedloom_api.launcher.workers import start_workers
from server_app.federation.examples import with_answers
from server_app.federation.simulated import SimulatedFederation, open_simulation
from server_app.outputs.run_log import Writer
from server_app.rounds.lifecycle import OpenJob
from tasks.models.devices import using_threads

_OBJECTS_BETWEEN_COLLECTIONS = 200_000  # or each of a million rows is walked through many times


def run(log: Writer, recipe: dict[str, Any], out: str, resume: bool, beside: str) -> None:
    given, other = Recipe.model_validate(recipe), Path(beside) if beside else None
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    with open_simulation(given, Path(out), resume, log.show, beside=other) as job:
        log.write({"claimed": True})
        if job.recipe.method.traits.only_sums:
            assert isinstance(job.federation, SimulatedFederation)
            job.run_with(DirectTransport(job.federation))
            log.write({"exit": 0})
            return
        pool, server_app = _start_workers(job), ServerApp()

        @server_app.main()
        def serve(grid: Grid, context: Context) -> None:
            with reporting_errors(log):  # here, since Flower's engine may never return
                replace(job, spare_cores=Machine.detect().cores).run(grid)
                if job.recipe.simulation.examples and not job.recipe.method.traits.scores:
                    log.write({"examples": _examples(job)})
                log.write({"exit": 0})

        each: dict[str, Any] = {"num_cpus": pool.share, "num_gpus": pool.gpu_share}
        backend = {"client_resources": each}
        run_simulation(server_app, client_app, num_supernodes=pool.workers, backend_config=backend)


def _examples(job: OpenJob) -> str:
    assert isinstance(job.federation, SimulatedFederation)
    count, result = job.recipe.simulation.examples, job.output.path / job.recipe.task.result_name
    with using_threads(Machine.detect().cores):
        return with_answers(job.task, job.federation.test_rows(count), count, result)


def _start_workers(job: OpenJob) -> Pool:
    assert isinstance(job.federation, SimulatedFederation)
    recipe, wish = job.recipe, job.recipe.simulation
    at_once = 1 if recipe.method.traits.pools_rows else len(job.sites)
    if wish.ray_address != "local":
        # Flower waits for each request on a thread of a default ThreadPoolExecutor, of this size.
        at_once = min(at_once, 32, (os.cpu_count() or 1) + 4)
    named = filter(None, (recipe.data.path, recipe.data.test_path, recipe.task.model))
    shared = [folder.site_file(job.name) for folder in job.federation.folders.values()]
    shared += [path for path in map(Path, named) if path.is_absolute()]
    parameters = job.task.parameter_count()
    return start_workers(wish, at_once, parameters, shared, job.progress.note, byte_size(job.start))
