"""Starts the Ray workers of a simulation or a study, on this machine or on a cluster."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from fedloom.errors import JobError, first_line
from fedloom.recipe import SimulationSettings
from fedloom_api.launcher.pool import Machine, Pool, size_cluster_pool, size_pool

# Ray would reserve 30% of the machine's memory; only the requests under way live here.
_MIN_OBJECT_STORE_BYTES = 200 * 2**20


def start_workers(
    wish: SimulationSettings,
    at_once: int,
    parameters: int,
    shared: Sequence[Path],
    request_bytes: int = 0,
) -> Pool:
    """At most `at_once` of them. Every node of a cluster must see the paths in `shared`."""
    from fedloom_api.launcher.cluster import Cluster  # it imports Ray

    if wish.ray_address == "local":
        pool = size_pool(Machine.detect().with_its_gpus(), at_once, parameters, wish)
        start_ray(pool, bytes_in_flight=4 * pool.workers * request_bytes)
        return pool
    cluster = Cluster.find(wish.ray_address)
    pool = size_cluster_pool([node.machine for node in cluster.nodes], at_once, parameters, wish)
    cluster.join(pool)
    cluster.require_shared(shared)
    joined = f"Joined the Ray cluster at {cluster.address}. Nodes: {len(cluster.nodes)}.\n"
    return replace(pool, place=joined)


def start_ray(pool: Pool, bytes_in_flight: int = 0) -> None:
    """Flower would start it too, but if that fails, the job waits for workers that never come."""
    import ray

    os.environ.update(pool.environment(), PYTHONPATH=os.pathsep.join(sys.path))
    try:
        ray.init(
            "local",
            num_cpus=pool.workers,
            num_gpus=pool.gpus,
            object_store_memory=_MIN_OBJECT_STORE_BYTES + bytes_in_flight,
            include_dashboard=False,
            logging_level=logging.WARNING,
        )
    except Exception as error:  # Ray raises a plain one when it times out
        raise JobError(
            f"Ray did not start: {first_line(error)} It allows itself only 30 seconds, so try "
            "again when the machine is less busy."
        ) from error
