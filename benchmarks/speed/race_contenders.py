"""Sets up each contender, times its command, and collects its adapter."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import tomli_w
import torch
from flare.environment import prepare
from race_job import ALPHA, BATCH_SIZE, MAX_TOKENS, RANK, Job
from safetensors.torch import save_file
from stock_trainer import lora_config

from fedloom.errors import JobError
from fedloom.runtime.environment import isolated_environment
from fedloom_api.launcher.pool import Machine

_HERE = Path(__file__).resolve().parent
_PROGRAMS = Path(sys.executable).parent

Figures = dict[str, Any]


@dataclass(frozen=True)
class _Track:
    """One run's folders and environment."""

    job: Job
    out: Path
    scratch: Path
    environment: dict[str, str]

    @property
    def job_file(self) -> Path:
        return self.out / "job.json"

    def time(self, *command: str | Path, **variables: str) -> float:
        """The seconds from the process's start to its exit."""
        with (self.out / "log.txt").open("a") as log:
            started = time.perf_counter()
            status = subprocess.call(
                command,
                cwd=self.scratch,
                env=self.environment | variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            seconds = time.perf_counter() - started
        if status:
            raise self.failure(f"ended with status {status}")
        return seconds

    def require(self, path: Path) -> Path:
        """Flower and FLARE can both end with status 0 after a job has failed."""
        if not path.exists():
            raise self.failure(f"left no {path.name}")
        return path

    def failure(self, what: str) -> JobError:
        return JobError(f"{self.out.name} {what}. See {self.out / 'log.txt'}.")

    def passes(self) -> Figures:
        lines = self.require(self.out / "passes.jsonl").read_text().splitlines()
        passes = [json.loads(line) for line in lines]
        return {key: sum(one[key] for one in passes) for key in passes[0]}


def run(contender: str, job: Job, out: Path, cache: Path) -> tuple[Figures, Path]:
    """Returns what the run cost, and its adapter's folder. Replaces `out`."""
    system, _, style = contender.partition("-")
    with _track(job, out) as track:
        if system == "flower":
            return _flower(track, style)
        if system == "flare":
            return _flare(track, style, prepare(cache))
        return _fedloom(track)


def _fedloom(track: _Track) -> tuple[Figures, Path]:
    job, recipe_file, result = track.job, track.out / "recipe.toml", track.out / "result"
    recipe = {
        "task": {"model": job.model, "max_tokens": MAX_TOKENS},
        # With no rows held out, Fedloom evaluates as little as the others: nothing. It still
        # sends each site its three requests for scores and a check, and writes its report.
        "data": {"path": job.rows_folder, "validation_share": 0.0, "test_share": 0.0},
        "eval": {"max_rows": 1, "test_rows": 1},
        "method": {"name": "fedavg", "rounds": job.rounds},
        "lora": {"rank": RANK, "alpha": ALPHA, "merge": "average"},
        "train": {"steps": job.steps, "batch_size": BATCH_SIZE, "learning_rate": job.learning_rate},
        "simulation": {"threads": job.threads},
    }
    recipe_file.write_text(tomli_w.dumps(recipe))
    seconds = track.time(_PROGRAMS / "fedloom", "simulate", recipe_file, "--out", result)
    cost = json.loads((result / "summary.json").read_text())["cost"]
    figures = {key: cost[key] for key in ("steps", "tokens", "train_seconds")}
    return {"seconds": seconds} | figures, result / "adapter"


def _flower(track: _Track, style: str) -> tuple[Figures, Path]:
    job, app, flwr = track.job, track.scratch / "stock-flower", _PROGRAMS / "flwr"
    shutil.copytree(_HERE / "stock_flower", app / "stock_flower")
    (app / "stock_flower" / "app.toml").rename(app / "pyproject.toml")
    for module in ("race_job.py", "stock_trainer.py"):
        shutil.copy(_HERE / module, app)
    config = track.out / "run-config.toml"
    values = {"job": str(track.job_file), "style": style, "out": str(track.out)}
    config.write_text(tomli_w.dumps(values))
    # Our own ports, or `flwr` would hand the job to a SuperLink that someone has left running.
    http, control = _free_ports()
    own = {
        "FLWR_HOME": str(track.scratch / "flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": http,
        "FLWR_LOCAL_CONTROL_API_PORT": control,
    }

    # This also starts the local SuperLink. A user pays for that only once, so it is not counted.
    sizes = (
        f"--num-supernodes={job.sites}",
        f"--client-resources-num-cpus={job.threads}",
        f"--init-args-num-cpus={min(job.sites * job.threads, Machine.detect().cores)}",
    )
    track.time(flwr, "federation", "simulation-config", *sizes, **own)
    seconds = track.time(flwr, "run", app, "--stream", "--run-config", config, **own)
    return {"seconds": seconds} | track.passes(), track.require(track.out / "adapter")


def _flare(track: _Track, style: str, python: Path) -> tuple[Figures, Path]:
    workspace, adapter = track.scratch / "flare", track.out / "adapter"
    arguments = (track.job_file, style, track.out)
    seconds = track.time(python, "-m", "flare.job", *arguments, PYTHONPATH=str(_HERE))

    saved = track.require(workspace / "server/simulate_job/app_server/FL_global_model.pt")
    lora_config().save_pretrained(str(adapter))
    save_file(torch.load(saved, weights_only=True)["model"], adapter / "adapter_model.safetensors")
    return {"seconds": seconds} | track.passes(), adapter


@contextmanager
def _track(job: Job, out: Path) -> Iterator[_Track]:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    # Ray's sockets go below it, so its path must be short.
    with tempfile.TemporaryDirectory(prefix="race-", dir="/tmp") as name:
        scratch = Path(name).resolve()
        environment = isolated_environment(scratch) | {
            "CUDA_VISIBLE_DEVICES": "",
            "HF_HUB_OFFLINE": "1",  # the referee has fetched the model
            "MKL_NUM_THREADS": str(job.threads),
            "OMP_NUM_THREADS": str(job.threads),
            "PATH": f"{_PROGRAMS}{os.pathsep}{os.environ['PATH']}",
        }
        track = _Track(job, out, scratch, environment)
        job.save(track.job_file)
        try:
            yield track
        finally:
            _end_processes_in(scratch)


def _end_processes_in(scratch: Path) -> None:
    """Flower and FLARE detach their children, which still work in the folder that we made."""
    while left := [
        process
        for process in psutil.process_iter(["cwd"])
        if Path(process.info["cwd"] or "").is_relative_to(scratch)
    ]:
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        time.sleep(0.1)


def _free_ports() -> tuple[str, str]:
    any_port = ("127.0.0.1", 0)
    with socket.create_server(any_port) as one, socket.create_server(any_port) as other:
        return str(one.getsockname()[1]), str(other.getsockname()[1])
