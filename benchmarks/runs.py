"""Runs a benchmark's jobs in this process, on one core, and sums them up over seeds.

A finished job is not run again, and one that another process has taken is left to it. So the same
command resumes, and a second copy of it uses a second core.
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
import torch
from filelock import FileLock, Timeout
from scipy import stats

import fedloom_api
from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.storage.files import syncing_at_the_end
from fedloom_api.launcher.direct import DirectTransport
from server_app.federation.simulated import SimulatedFederation, open_simulation
from server_app.outputs.comparison import YARDSTICKS, add_comparison, yardstick_recipe
from server_app.outputs.folder import OutputFolder

SEEDS: Sequence[int] = (0, 1, 2)
TUNING_SEED = 100

Jobs = dict[Any, list[fedloom_api.Result]]  # each has one for every seed


def arguments(description: str | None, settings: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="the data's folder")
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--only", nargs="+", choices=settings, default=settings)
    parser.add_argument("--tune", action="store_true", help="try settings, without any test file")
    return parser.parse_args()


def rows(data: Path, name: str, tuning: bool = False) -> list[str]:
    """The overrides for NAME_train and NAME_test. Tuning scores rows held out of the first."""
    [train], [test] = (data.glob(f"{name}_{split}.*") for split in ("train", "test"))
    return [f"data.path={train}", *([] if tuning else [f"data.test_path={test}"])]


def sample(data: Path, name: str, count: int | None, out: Path) -> list[str]:
    """The override for so many of the training rows, dealt as the whole file would be."""
    if count is None:
        return []
    if not (path := out / "train.parquet").exists():
        source = str(next(data.glob(f"{name}_train.*")))
        table = datasets.load_dataset("json", data_files=source, split="train")
        out.mkdir(parents=True, exist_ok=True)
        table.shuffle(seed=0).select(range(count)).to_parquet(path)
    return [f"data.path={path}"]


def run_all(
    recipe: str, out: Path, jobs: Mapping[str, Sequence[str]], seeds: Sequence[int] = SEEDS
) -> Jobs:
    """`jobs` are overrides by name."""
    torch.set_num_threads(1)
    out.mkdir(parents=True, exist_ok=True)
    for wait in (False, True):
        for folder, overrides in _each(out, jobs, seeds):
            with suppress(Timeout), FileLock(f"{folder}.lock", blocking=wait):
                _run(load_recipe(recipe, overrides), folder)
    return {name: [fedloom_api.load_result(out / f"{name}, {s}") for s in seeds] for name in jobs}


def compared(recipe: str, out: Path, overrides: Sequence[str], seed: int) -> fedloom_api.Result:
    """What `fedloom simulate --compare` gives."""
    [job] = run_all(recipe, out, {"job": overrides}, [seed])["job"]
    stated, output = load_recipe(recipe, overrides), OutputFolder(job.path)
    for way in YARDSTICKS:
        _run(yardstick_recipe(stated, job.recipe, way), output.beside(way).path, beside=job.path)
    add_comparison(output)
    return fedloom_api.load_result(job.path)


def interval(values: Sequence[float], digits: int = 1) -> str:
    """The mean, and the half-width of its 95% t interval."""
    mean = f"{fmean(values):,.{digits}f}"
    if len(values) < 2:
        return mean
    return f"{mean} ± {stats.sem(values) * stats.t.ppf(0.975, len(values) - 1):,.{digits}f}"


def print_table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    print(
        "",
        *(f"| {' | '.join(line)} |" for line in (header, ["---"] * len(header), *lines)),
        sep="\n",
    )


def _each(
    out: Path, jobs: Mapping[str, Sequence[str]], seeds: Sequence[int]
) -> Iterator[tuple[Path, list[str]]]:
    for seed in seeds:
        for name, overrides in jobs.items():
            yield (
                out / f"{name}, {seed}",
                [*overrides, f"seed={seed}", f"simulation.split_key={seed}"],
            )


def _run(recipe: Recipe, folder: Path, beside: Path | None = None) -> None:
    done = folder / "finished"
    if done.exists():
        return
    opening = open_simulation(recipe, folder, True, lambda event: None, beside=beside)
    with syncing_at_the_end(folder), opening as job:
        assert isinstance(job.federation, SimulatedFederation)
        job.run_with(DirectTransport(job.federation), report=False)
    done.touch()
