"""Times a site's training on this machine's GPU, without Ray or Flower. Skips if there is none.

    python benchmarks/speed/gpu.py ROWS.jsonl[.gz] [--model NAME] [--device D]... [--only NAME]...

Give --device twice for several GPUs, or as cpu to try the benchmark itself. Every variant takes the
same steps from the same start, so the losses compare.
"""

import argparse
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import torch
from race_job import Row
from race_referee import Referee
from race_results import spread
from site_contenders import Fedloom, PlainOpacus, Stock, site_recipe
from stock_trainer import encode, load_tokenizer

from fedloom.errors import FedloomError
from fedloom.recipe import Hardware
from tasks.base import Placement
from tasks.models import devices
from tasks.models.out_of_memory import release_memory
from tasks.registry import build_task

Turn = list[list[Row]]  # batches

VARIANTS: dict[str, Callable[[str, Placement, int], Fedloom | Stock]] = {
    "bfloat16": lambda model, at, _: Fedloom(model, at),
    "float32": lambda model, at, _: Fedloom(model, replace(at, precision="float32")),
    "checkpointing": lambda model, at, _: Fedloom(model, replace(at, gradient_checkpointing=True)),
    "4-bit": lambda model, at, _: Fedloom(model, replace(at, four_bit=True)),
    "stock": lambda model, at, _: Stock(model, at),
    "stock-checkpointing": lambda model, at, _: Stock(model, at, checkpointing=True),
    "private": lambda model, at, _: Fedloom(model, at, private=True, share_passes=False),
    "private-shared": lambda model, at, _: Fedloom(model, at, private=True),
    "opacus": lambda model, at, size: PlainOpacus(model, at, size, physical=size),
}
_PRIVATE = ("private", "private-shared", "opacus")


def measure(name: str, model: str, placement: Placement, turns: list[Turn]) -> str:
    """The first turn loads the model, sizes the passes and warms the kernels up."""
    tokenizer, device = load_tokenizer(model), placement.device
    if name in _PRIVATE:
        turns = [turn[:1] for turn in turns]
    contender = VARIANTS[name](model, placement, len(turns[0][0]))
    contender.start_from(build_task(site_recipe(model, private=False)).initial_weights(0))
    speeds = []
    try:
        contender.turn(turns[0])
        if device != "cpu":
            torch.cuda.reset_peak_memory_stats(device)
        for turn in turns[1:]:
            tokens = sum(len(encode(tokenizer, row)["input_ids"]) for rows in turn for row in rows)
            started = time.perf_counter()
            loss = contender.turn(turn)
            if device != "cpu":
                torch.cuda.synchronize(device)
            speeds.append(tokens / (time.perf_counter() - started))
    finally:
        contender.close()
    peak = "n/a" if device == "cpu" else f"{torch.cuda.max_memory_allocated(device) / 1e9:.1f}"
    return f"{spread(speeds, ',.0f')} | {peak} | {'n/a' if name in _PRIVATE else f'{loss:.3f}'}"


def compare(arguments: argparse.Namespace) -> None:
    placement = devices.place(Hardware(device=arguments.device or "cuda", precision="bfloat16"))
    model, size, steps = arguments.model, arguments.batch_size, arguments.steps
    rows = iter(Referee(model).choose(arguments.rows, (arguments.turns + 1) * steps * size, None))
    turns = [
        [[next(rows) for _ in range(size)] for _ in range(steps)]
        for _ in range(arguments.turns + 1)
    ]
    print(f"{model} on {', '.join(map(devices.describe, placement.devices))}\n")
    print("| Variant | Real tokens a second | Peak GB | Last turn's loss |\n|---|---|---|---|")
    for name in arguments.only or VARIANTS:
        line = "needs the four-bit extra"
        try:
            if name != "4-bit" or find_spec("bitsandbytes"):
                line = measure(name, model, placement, turns)
        except torch.OutOfMemoryError:
            line = "out of memory"
        print(f"| {name} | {line} |", flush=True)
        release_memory()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("rows", type=Path, help="JSON Lines with instruction, input and output")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--device", action="append", help="by default the first GPU")
    add("--only", action="append", choices=VARIANTS, help="by default all")
    add("--batch-size", type=int, default=32, help="rows in a step")
    add("--steps", type=int, default=5, help="in a turn. A private turn has one")
    add("--turns", type=int, default=3, help="that are timed")
    arguments = parser.parse_args()
    if min(arguments.batch_size, arguments.steps, arguments.turns) < 1:
        parser.error("--batch-size, --steps and --turns must be 1 or more")
    if not arguments.device and not devices.gpu_count():
        print("Skipped: there is no GPU.")
        return
    try:
        compare(arguments)
    except FedloomError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
