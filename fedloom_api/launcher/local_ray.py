"""Starts Ray on this machine, for a simulation or a study."""

import logging
import os
import sys

from fedloom.errors import JobError, first_line
from fedloom_api.launcher.pool import Pool

# Ray would reserve 30% of the machine's memory; only the requests under way live here.
_MIN_OBJECT_STORE_BYTES = 200 * 2**20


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
