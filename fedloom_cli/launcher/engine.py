"""The child's side: checks the input, then runs the job on Flower's simulation engine.

It reads its order from standard input and writes events to the descriptor in its argument. It
never shuts Ray down politely, which would wait for ever on a stuck worker: the supervisor ends
the whole session as soon as it has the verdict.
"""

import json
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedloom.errors import FedloomError
from fedloom.recipe import Recipe
from fedloom_cli.launcher.pool import Machine, Pool, size_cluster_pool, size_pool
from fedloom_cli.launcher.processes import end_session
from fedloom_cli.main import unexpected

if TYPE_CHECKING:
    from fedloom_cli.launcher.cluster import Cluster
    from server_app.lifecycle import OpenJob

Backend = dict[str, dict[str, Any]]  # Flower's backend_config
Send = Callable[[dict[str, Any]], None]

# Ray would reserve 30% of the machine's memory; only the requests under way live here.
_MIN_OBJECT_STORE_BYTES = 200 * 2**20


def main() -> None:
    descriptor = int(sys.argv[1])
    os.set_inheritable(descriptor, False)
    events = os.fdopen(descriptor, "w", encoding="utf-8", buffering=1)
    order = json.loads(sys.stdin.readline())
    watchdog = threading.Thread(target=_end_with_supervisor, args=[Path.cwd()])
    watchdog.start()

    def send(message: dict[str, Any]) -> None:
        events.write(json.dumps(message) + "\n")

    with _reporting_errors(send):
        _run(Recipe.model_validate(order["recipe"]), Path(order["out"]), order["resume"], send)


def _run(recipe: Recipe, out: Path, resume: bool, send: Send) -> None:
    # Imported here, so that the watchdog already runs during these seconds.
    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp
    from flwr.simulation import run_simulation

    from client_app.app import app as client_app
    from fedloom_cli.launcher.cluster import Cluster
    from server_app.simulation import open_simulation

    address = recipe.simulation.ray_address
    cluster = None if address == "local" else Cluster.find(address)
    with open_simulation(recipe, out, resume, lambda event: send(asdict(event))) as simulation:
        send({"claimed": True})
        at_once = 1 if recipe.method.traits.pools_rows else len(simulation.sites)
        if cluster:
            pool, backend = _on_cluster(cluster, simulation, at_once)
        else:
            pool, backend = _on_this_machine(simulation, at_once)
        simulation.progress.note(f"Workers: {pool.workers}. Threads each: {pool.threads}.")

        server_app = ServerApp()

        @server_app.main()
        def serve(grid: Grid, context: Context) -> None:
            with _reporting_errors(send):
                simulation.run(grid)
                send({"exit": 0})

        run_simulation(server_app, client_app, num_supernodes=pool.workers, backend_config=backend)


def _on_this_machine(simulation: "OpenJob", at_once: int) -> tuple[Pool, Backend]:
    from fedloom.tensors import byte_size

    parameters = simulation.task.parameter_count()
    pool = size_pool(Machine.detect(), at_once, parameters, simulation.recipe.simulation)
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(pool.threads)
    in_flight = 4 * pool.workers * byte_size(simulation.start)
    return pool, {
        "client_resources": {"num_cpus": 1, "num_gpus": 0.0},
        "init_args": {
            "address": "local",
            "num_cpus": pool.workers,
            "num_gpus": 0,
            "object_store_memory": _MIN_OBJECT_STORE_BYTES + in_flight,
        },
    }


def _on_cluster(cluster: "Cluster", simulation: "OpenJob", at_once: int) -> tuple[Pool, Backend]:
    from server_app.simulation import SimulatedVenue

    assert isinstance(simulation.venue, SimulatedVenue)
    recipe, nodes = simulation.recipe, [node.machine for node in cluster.nodes]
    # Flower waits for each request on a thread of a default ThreadPoolExecutor, of this size.
    at_once = min(at_once, 32, (os.cpu_count() or 1) + 4)
    pool = size_cluster_pool(nodes, at_once, simulation.task.parameter_count(), recipe.simulation)
    cluster.join(pool.threads)
    sites = [folder.rows(simulation.name) for folder in simulation.venue.folders.values()]
    model = [Path(recipe.task.model)] if Path(recipe.task.model).is_absolute() else []
    cluster.require_shared([*sites, *model])
    simulation.progress.note(f"Joined the Ray cluster at {cluster.address}. Nodes: {len(nodes)}.")
    return pool, {"client_resources": {"num_cpus": pool.share, "num_gpus": 0.0}}


@contextmanager
def _reporting_errors(send: Send) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        traceback.print_exc()
        if isinstance(error, FedloomError):
            send({"exit": error.exit_status, "error": str(error)})
        else:
            send({"exit": 1, "error": unexpected(error)})


def _end_with_supervisor(scratch: Path) -> None:
    """Standard input closes when the supervisor dies, even by SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    end_session(os.getsid(0))
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main()
