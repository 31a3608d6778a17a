"""The child's side of a simulation: checks the input, then runs the job on Flower's engine."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedloom.recipe import Recipe
from fedloom_api.launcher.child import Send, obey, reporting_errors
from fedloom_api.launcher.pool import Machine, Pool
from fedloom_api.launcher.workers import start_workers

if TYPE_CHECKING:
    from server_app.rounds.lifecycle import OpenJob


def _run(order: dict[str, Any], send: Send) -> None:
    # Imported here, so that the watchdog already runs during these seconds.
    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp
    from flwr.simulation import run_simulation

    from client_app.app import app as client_app
    from server_app.federation.simulated import open_simulation

    recipe, out = Recipe.model_validate(order["recipe"]), Path(order["out"])
    with open_simulation(recipe, out, order["resume"], lambda event: send(asdict(event))) as job:
        send({"claimed": True})
        pool = _start_workers(job)
        job.progress.note(pool.describe())
        server_app = ServerApp()

        @server_app.main()
        def serve(grid: Grid, context: Context) -> None:
            with reporting_errors(send):
                replace(job, spare_cores=Machine.detect().cores).run(grid)
                send({"exit": 0})

        each: dict[str, Any] = {"num_cpus": pool.share, "num_gpus": pool.gpu_share}
        backend = {"client_resources": each}
        run_simulation(server_app, client_app, num_supernodes=pool.workers, backend_config=backend)


def _start_workers(job: "OpenJob") -> Pool:
    from fedloom.tensors import byte_size
    from server_app.federation.simulated import SimulatedFederation

    assert isinstance(job.federation, SimulatedFederation)
    recipe, wish = job.recipe, job.recipe.simulation
    at_once = 1 if recipe.method.traits.pools_rows else len(job.sites)
    if wish.ray_address != "local":
        # Flower waits for each request on a thread of a default ThreadPoolExecutor, of this size.
        at_once = min(at_once, 32, (os.cpu_count() or 1) + 4)
    named = filter(None, (recipe.data.path, recipe.data.test_path, recipe.task.model))
    shared = [folder.site_file(job.name) for folder in job.federation.folders.values()]
    shared += [path for path in map(Path, named) if path.is_absolute()]
    return start_workers(wish, at_once, job.task.parameter_count(), shared, byte_size(job.start))


if __name__ == "__main__":
    obey(_run)
