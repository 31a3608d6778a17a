"""Runs `private-lora` on given rows at epsilon 8, at epsilon 1 and without privacy.

    python benchmarks/private_utility.py TRAIN.jsonl TEST.jsonl --out DIR

The sites' own scores are noisy, so each adapter is scored exactly afterwards, on rows of TEST,
which no job has seen. Finished runs in DIR are reused.
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

import safetensors.torch
import tomli_w

from client_app.training.loop import measure_losses
from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.tensors import Tensors
from tasks.data.sources import read_rows
from tasks.registry import build_task, columns_of


def run_job(recipe: Recipe, out: Path) -> Tensors:
    """The adapter that `fedloom simulate` gives."""
    out.parent.mkdir(parents=True, exist_ok=True)
    path, adapter = out.with_suffix(".toml"), out / "adapter" / "adapter_model.safetensors"
    if not adapter.exists():
        path.write_text(tomli_w.dumps(recipe.model_dump(exclude_none=True)), encoding="utf-8")
        command = [sys.executable, "-m", "fedloom_cli", "simulate", str(path), f"--out={out}"]
        subprocess.run([*command, "--resume"], check=True, stdout=subprocess.DEVNULL)
    return safetensors.torch.load_file(adapter)


def without_privacy(recipe: Recipe) -> Recipe:
    return recipe.model_copy(update={"privacy": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    for name in ("train", "test"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--out", type=lambda path: Path(path).resolve(), required=True)
    parser.add_argument("--rows", type=int, default=120, help="of TEST")
    arguments = parser.parse_args()

    data = [f"data.path={arguments.train}", "data.test_share=0"]  # the scores are charged anyway
    recipe = load_recipe("private-lora", data)
    strict = load_recipe("private-lora", [*data, "privacy.epsilon=1"])
    jobs = {"epsilon-8": recipe, "epsilon-1": strict, "no-privacy": without_privacy(recipe)}
    task, rows = build_task(recipe), read_rows(str(arguments.test), columns_of(recipe)).to_list()
    examples = task.encode(random.Random(0).sample(rows, min(arguments.rows, len(rows))))
    before = measure_losses(task, task.initial_weights(0), examples, 320)
    print(f"starting model: loss {fmean(before):.3f}", flush=True)
    for name, job in jobs.items():
        after = measure_losses(task, run_job(job, arguments.out / name), examples, 320)
        changes = [new - old for new, old in zip(after, before, strict=True)]
        print(
            f"{name}: loss {fmean(after):.3f}, change {fmean(changes):+.3f} "
            f"(standard error over rows {stdev(changes) / len(changes) ** 0.5:.3f})",
            flush=True,
        )


if __name__ == "__main__":
    main()
