"""Times a site's training on this machine's GPU, without Ray or Flower. Skips if there is none.

    python benchmarks/gpu.py ROWS.jsonl [--set KEY=VALUE]... [--device DEVICE]... [--only NAME]...

Name a model with --set task.model=NAME. Give --device twice for several GPUs, or as cpu to try the
benchmark itself. Every variant takes the same steps from the same start, so the losses compare.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from client_app.crew import Crew
from client_app.memory import measure_room, pass_tokens
from client_app.privacy.dp_sgd import DpSgd
from client_app.training import draw_batches, measure_losses, train
from fedloom.lora import trained_part
from fedloom.privacy.accounting import Release
from fedloom.recipe import Hardware, Recipe
from fedloom.recipe_file import load_recipe
from tasks import devices
from tasks.base import Placement, Row, is_coarse
from tasks.data.reading import read_rows
from tasks.registry import build_task, columns_of

VARIANTS: dict[str, dict[str, Any]] = {
    "float32": {"precision": "float32"},
    "bfloat16": {"precision": "bfloat16"},
    "checkpointing": {"gradient_checkpointing": True},
    "4-bit": {"four_bit": True},
    "private": {},
}


def measure(recipe: Recipe, placement: Placement, rows: Sequence[Row], is_private: bool) -> str:
    task, settings, device = build_task(recipe, placement), recipe.train, placement.device
    crew = Crew(recipe, placement) if placement.other_devices else None
    examples, start = task.encode(rows), task.initial_weights(0)
    drawn = draw_batches(len(examples), settings.batch_size, 0, settings.steps, seed=0)
    batches = [[examples[row] for row in batch] for batch in drawn]
    if is_private:  # the first batch in every step, so that the tokens are known
        batches = [batches[0]] * settings.steps

    def fit(steps: int) -> dict[str, torch.Tensor]:
        units, shares = [[row] for row in batches[0]], not is_coarse(task)
        private = DpSgd(units, Release(1.0, 1.0, steps), 1.0, len(units), shares)
        chosen = private if is_private else batches[:steps]
        trainable = trained_part(start, recipe.lora.rule)
        return train(task, start, chosen, settings, trainable=trainable, seed=0, crew=crew).weights

    try:
        fit(1)  # loads the model, sizes the passes and warms the kernels up
        tokens = pass_tokens(task, settings.micro_batch_tokens)
        if device != "cpu":
            torch.cuda.reset_peak_memory_stats(device)
        started = time.perf_counter()
        weights = fit(settings.steps)  # ends with a copy to the CPU, which waits for the GPU
        seconds = time.perf_counter() - started
    finally:
        if crew:
            crew.dismiss()
    peak = "n/a" if device == "cpu" else f"{torch.cuda.max_memory_allocated(device) / 1e9:.1f}"
    speed = sum(row.length for batch in batches for row in batch) / seconds
    losses = measure_losses(task, weights, batches[0], None)
    note = "" if measure_room(task).holds_any_row else " (a row of task.max_tokens does not fit)"
    return f"{speed:,.0f} | {peak} | {tokens:,}{note} | {sum(losses) / len(losses):.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=Path)
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--device", action="append")
    parser.add_argument("--only", action="append", choices=VARIANTS)
    arguments = parser.parse_args()
    if not arguments.device and not devices.gpu_count():
        print("Skipped: there is no GPU.")
        return

    placement = devices.place(Hardware(device=arguments.device or "cuda"))
    recipe = load_recipe("multilingual", ["train.steps=10", "train.batch_size=16", *arguments.set])
    rows = read_rows(str(arguments.rows), columns_of(recipe)).to_list()
    print(f"{recipe.task.model} on {', '.join(map(devices.describe, placement.devices))}\n")
    print("| Variant | Real tokens/s | Peak GB | Tokens a pass | Loss |\n|---|---|---|---|---|")
    for name in arguments.only or VARIANTS:
        line = "needs the four-bit extra"
        try:
            if name != "4-bit" or find_spec("bitsandbytes"):
                line = measure(
                    recipe, replace(placement, **VARIANTS[name]), rows, name == "private"
                )
        except torch.OutOfMemoryError:
            line = "out of memory"
        print(f"| {name} | {line} |", flush=True)
        devices.release_memory()


if __name__ == "__main__":
    main()
