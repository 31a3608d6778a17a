"""Joins a Ray cluster that something else started, and that stays up when the job ends."""

import logging
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError, RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedloom.errors import InputError, JobError, first_line
from fedloom_api.launcher.pool import Gpus, Machine, Pool

_CONNECT_SECONDS = 10
_LOOK_SECONDS = 300  # Python can take minutes to start from a busy shared file system
# Workers inherit their node's environment, not ours, yet must find the model that we fetched.
_PASSED_ON = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_HUB_DISABLE_TELEMETRY",
    "HF_HUB_OFFLINE",
    "FLWR_TELEMETRY_ENABLED",
    "TOKENIZERS_PARALLELISM",
    "XDG_CACHE_HOME",
)


@dataclass(frozen=True)
class Node:
    id: str
    address: str
    machine: Machine


@dataclass(frozen=True)
class Cluster:
    address: str
    nodes: list[Node]  # those that offer cores

    @classmethod
    def find(cls, address: str) -> "Cluster":
        """Disconnects again: the workers' threads depend on the nodes, and are set on joining."""
        _require_listening(address)
        _connect(address, {})
        listed = ray.nodes()  # type: ignore[no-untyped-call]
        ray.shutdown()
        nodes = [
            Node(n["NodeID"], n["NodeManagerAddress"], machine)
            for n in listed
            if n["Alive"] and (machine := _machine(n["Resources"])).cores
        ]
        if not nodes:
            raise InputError(f"simulation.ray_address: no node at {address} offers a CPU.")
        return cls(address, nodes)

    def join(self, pool: Pool) -> None:
        """Flower uses this connection instead of starting a Ray of its own."""
        environment = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
        environment["PYTHONPATH"] = os.pathsep.join(sys.path)
        _connect(self.address, environment | pool.environment())

    def require_shared(self, paths: Sequence[Path]) -> None:
        # Nested, so that Ray sends the code itself and the node need not import Fedloom.
        def unseen(names: list[str]) -> list[str]:
            return [name for name in names if not Path(name).exists()]

        look, names = ray.remote(unseen), list(map(str, paths))
        for node in self.nodes:
            there = NodeAffinitySchedulingStrategy(node.id, soft=False)
            answer = look.options(num_cpus=0, scheduling_strategy=there).remote(names)
            try:
                missing = ray.get(answer, timeout=_LOOK_SECONDS)
            except RayError as error:
                raise JobError(
                    f"The Ray node {node.address} does not run tasks: {first_line(error)}"
                ) from error
            if missing:
                raise InputError(
                    f"The Ray node {node.address} cannot see {missing[0]}. The output folder, "
                    "simulation.site_root, the data and a model folder must be on a file system "
                    "that every node has at the same path."
                )


def _machine(resources: dict[str, float]) -> Machine:
    cores, memory, gpus = (int(resources.get(name, 0)) for name in ("CPU", "memory", "GPU"))
    return Machine(cores, memory, Gpus(gpus))


def _require_listening(address: str) -> None:
    """Ray itself would keep trying a wrong address for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f'simulation.ray_address: {address!r} is neither HOST:PORT nor "local".')
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise InputError(
            f"simulation.ray_address: nothing answers at {address} ({first_line(error)}). Start "
            "the cluster, or run on this machine with --set simulation.ray_address=local."
        ) from error


def _connect(address: str, environment: dict[str, str]) -> None:
    try:
        ray.init(address, runtime_env={"env_vars": environment}, logging_level=logging.WARNING)
    except (AuthenticationError, ConnectionError, RuntimeError) as error:
        # Ray wraps a refused token in other errors, with the first one's traceback as their text.
        cause = f"{error!r}\n{error.__cause__ or error}"
        if AuthenticationError.__name__ in cause:
            raise InputError(
                f"The Ray cluster at {address} needs its token. Set RAY_AUTH_MODE=token, and give "
                "the right token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH or ~/.ray/auth_token."
            ) from error
        raise InputError(
            f"Cannot join the Ray cluster at {address}. Run on one of its nodes, with the same "
            f"versions of Python and Ray. Ray says: {cause.strip().splitlines()[-1]}"
        ) from error
