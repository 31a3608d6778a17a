"""The child's side of a simulation: checks the input, then runs the job on Flower's engine."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedloom.recipe import Recipe
from fedloom_api.launcher.child import Send, obey, reporting_errors
from fedloom_api.launcher.local_ray import start_ray
from fedloom_api.launcher.pool import Machine, Pool, size_cluster_pool, size_pool

if TYPE_CHECKING:
    from fedloom_api.launcher.cluster import Cluster
    from server_app.rounds.lifecycle import OpenJob

Backend = dict[str, dict[str, Any]]  # Flower's backend_config


def _run(order: dict[str, Any], send: Send) -> None:
    # Imported here, so that the watchdog already runs during these seconds.
    from flwr.app import Context
    from flwr.serverapp import Grid, ServerApp
    from flwr.simulation import run_simulation

    from client_app.app import app as client_app
    from fedloom_api.launcher.cluster import Cluster
    from server_app.federation.simulated import open_simulation

    recipe, out, resume = (
        Recipe.model_validate(order["recipe"]),
        Path(order["out"]),
        order["resume"],
    )
    address = recipe.simulation.ray_address
    cluster = None if address == "local" else Cluster.find(address)
    with open_simulation(recipe, out, resume, lambda event: send(asdict(event))) as simulation:
        send({"claimed": True})
        at_once = 1 if recipe.method.traits.pools_rows else len(simulation.sites)
        if cluster:
            pool, backend = _on_cluster(cluster, simulation, at_once)
        else:
            pool, backend = _on_this_machine(simulation, at_once)
        simulation.progress.note(pool.describe())

        server_app = ServerApp()

        @server_app.main()
        def serve(grid: Grid, context: Context) -> None:
            with reporting_errors(send):
                replace(simulation, spare_cores=Machine.detect().cores).run(grid)
                send({"exit": 0})

        run_simulation(server_app, client_app, num_supernodes=pool.workers, backend_config=backend)


def _on_this_machine(simulation: "OpenJob", at_once: int) -> tuple[Pool, Backend]:
    from fedloom.tensors import byte_size

    parameters = simulation.task.parameter_count()
    machine = Machine.detect().with_its_gpus()
    pool = size_pool(machine, at_once, parameters, simulation.recipe.simulation)
    start_ray(pool, bytes_in_flight=4 * pool.workers * byte_size(simulation.start))
    return pool, {"client_resources": {"num_cpus": 1, "num_gpus": pool.gpu_share}}


def _on_cluster(cluster: "Cluster", simulation: "OpenJob", at_once: int) -> tuple[Pool, Backend]:
    from fedloom_api.launcher.cluster import read_by_workers
    from server_app.federation.simulated import SimulatedFederation

    assert isinstance(simulation.federation, SimulatedFederation)
    recipe, nodes = simulation.recipe, [node.machine for node in cluster.nodes]
    # Flower waits for each request on a thread of a default ThreadPoolExecutor, of this size.
    at_once = min(at_once, 32, (os.cpu_count() or 1) + 4)
    pool = size_cluster_pool(nodes, at_once, simulation.task.parameter_count(), recipe.simulation)
    cluster.join(pool)
    sites = [folder.terms(simulation.name) for folder in simulation.federation.folders.values()]
    cluster.require_shared([*sites, *read_by_workers(recipe)])
    simulation.progress.note(f"Joined the Ray cluster at {cluster.address}. Nodes: {len(nodes)}.")
    return pool, {"client_resources": {"num_cpus": pool.share, "num_gpus": pool.gpu_share}}


if __name__ == "__main__":
    obey(_run)
