"""Compares the time and memory of a private training step with a plain one on the same rows.

    python benchmarks/private_step.py ROWS.jsonl [--set KEY=VALUE]...

Both get a private job's padded passes, so the difference is the cost of clipping and noise.
Time is process CPU time on one thread, with the two kinds of step taking turns. Memory is the
peak resident size of a fresh process that takes steps of one kind only.
"""

import argparse
import multiprocessing
import random
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

import torch

from client_app.privacy.dp_sgd import DpSgd
from client_app.privacy.gradient_check import check_gradients
from client_app.training.loop import train
from fedloom.privacy.accounting import Release, epsilon_of
from fedloom.recipe import Recipe
from fedloom.recipe.loading import load_recipe
from fedloom.runtime.allocator import keep_freed_memory
from fedloom.tensors.lora import trained_part
from tasks.data.sources import read_rows
from tasks.registry import build_task, columns_of


def prepare(recipe: Recipe, data: Path) -> Callable[[bool, int], float]:
    """A function that takes one step, private or not, on a numbered batch, and times it."""
    torch.set_num_threads(1)
    keep_freed_memory()
    task, rows = build_task(recipe), read_rows(str(data), columns_of(recipe))
    weights = task.initial_weights(0)
    trainable = trained_part(weights, recipe.lora.rule)
    task.load(weights, training=True)
    tested = False

    def step(private: bool, number: int) -> float:
        nonlocal tested
        if private and not tested:  # as at a site, so that the memory includes both
            check_gradients(task, weights, trainable)
            tested = epsilon_of([Release(1.0, 0.02, 100)], 1e-5) > 0
        chosen = random.Random(number).sample(range(len(rows)), recipe.train.batch_size)
        batch = task.encode(rows.select(chosen).to_list())
        # A sample rate of 1 makes both kinds of step work on the very same rows.
        noisy = DpSgd([[row] for row in batch], Release(1.0), 1.0, len(batch))
        started = time.process_time()
        train(
            task, weights, noisy if private else [batch], recipe.train, trainable=trainable, seed=0
        )
        return time.process_time() - started

    return step


def peak_bytes(recipe: Recipe, data: Path, private: bool) -> int:
    step = prepare(recipe, data)
    for number in range(2):
        step(private, number)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--pairs", type=int, default=6)
    arguments = parser.parse_args()
    recipe = load_recipe(
        "multilingual", ["train.batch_size=32", "privacy.epsilon=8", *arguments.set]
    )

    peaks = {}
    for private in (False, True):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks[private] = fresh.submit(peak_bytes, recipe, arguments.data, private).result()
    print(
        f"Peak memory: plain {peaks[False] / 1e9:.2f} GB, private {peaks[True] / 1e9:.2f} GB, "
        f"ratio {peaks[True] / peaks[False]:.3f}",
        flush=True,
    )

    step = prepare(recipe, arguments.data)
    pairs = [
        {private: step(private, number) for private in ((True, False), (False, True))[number % 2]}
        for number in range(arguments.pairs)
    ]
    plain, noisy = (median(pair[private] for pair in pairs) for private in (False, True))
    ratios = sorted(pair[True] / pair[False] for pair in pairs)
    print(
        f"Median step: plain {plain:.2f} s, private {noisy:.2f} s; ratio {median(ratios):.3f} "
        f"(from {ratios[0]:.3f} to {ratios[-1]:.3f} over {len(pairs)} pairs)"
    )


if __name__ == "__main__":
    main()
