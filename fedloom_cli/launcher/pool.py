"""Sizes the pool of Ray workers to the cores and memory of a machine or a cluster."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedloom.recipe import SimulationSettings

_GB = 10**9
_COORDINATOR_BYTES = 2 * _GB  # with Ray's own processes
_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int

    @classmethod
    def detect(cls) -> "Machine":
        """Honours a container's limits, which are often far below the host's size."""
        pinned = hasattr(os, "sched_getaffinity")
        cores = len(os.sched_getaffinity(0)) if pinned else os.cpu_count() or 1
        quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
        if len(quota) == 2 and quota[0] > 0:
            cores = min(cores, math.ceil(quota[0] / quota[1]))
        limits = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
        return cls(cores, min([psutil.virtual_memory().total, *limits]))


@dataclass(frozen=True)
class Pool:
    workers: int
    threads: int  # per worker


@dataclass(frozen=True)
class ClusterPool(Pool):
    share: int  # the cores that each worker reserves


def worker_bytes(parameters: int) -> int:
    """float32 weights, as much again for loading and activations, and the libraries."""
    return 8 * parameters + int(1.2 * _GB)


def size_pool(machine: Machine, sites: int, parameters: int, wish: SimulationSettings) -> Pool:
    """Prefers many one-thread workers, since sites run in parallel better than matmuls do.

    Goes by total and not free memory, so that a resumed job gets the same thread count, on
    which the last digits of its result depend.
    """
    fitting = _workers_fitting(machine, parameters)
    automatic = max(1, min(machine.cores // (wish.threads or 1), fitting))
    workers = min(wish.workers or automatic, sites)
    return Pool(workers, wish.threads or max(1, machine.cores // workers))


def size_cluster_pool(
    nodes: Sequence[Machine], sites: int, parameters: int, wish: SimulationSettings
) -> ClusterPool:
    """Gives each worker the widest share of cores that still leaves room for all of them.

    Flower starts a worker for every share that fits on a node, and cannot be told where to send
    a request. So the share is all that spreads the work and keeps a node within its memory.
    """

    def room(share: int) -> int:
        return sum(node.cores // share for node in nodes)

    def is_enough(share: int) -> bool:
        fits = all(node.cores // share <= _workers_fitting(node, parameters) for node in nodes)
        return fits and share >= (wish.threads or 1)

    shares = range(1, max(node.cores for node in nodes) + 1)
    automatic = room(next(filter(is_enough, shares), shares[-1]))
    workers = min(wish.workers or automatic, sites, room(1))
    share = max(share for share in shares if room(share) >= workers)
    return ClusterPool(workers, wish.threads or share, share)


def _workers_fitting(machine: Machine, parameters: int) -> int:
    return max(1, int(0.9 * machine.memory - _COORDINATOR_BYTES) // worker_bytes(parameters))


def _numbers(*files: str) -> list[int]:
    """Empty if a file is absent or says "max"."""
    try:
        return [int(word) for name in files for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
