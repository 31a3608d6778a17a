"""Real tokens a second at one site, against stock PEFT, plain Opacus and the matmul peak.

    python benchmarks/speed/site_step.py ROWS.jsonl[.gz]

The contenders take turns, on one thread, with the same start and the same batches. The exit status
is 1 unless their losses agree at every step. Private steps differ by their noise, and the tests
compare their gradients instead.
"""

import argparse
import multiprocessing
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import torch
from race_job import BATCH_SIZE, Row
from race_referee import Referee
from race_results import spread
from site_contenders import Fedloom, PlainOpacus, Stock, matmul_peak, site_recipe, timed
from stock_trainer import IGNORED, encode, load_tokenizer
from torch.utils.flop_counter import FlopCounterMode

from fedloom.errors import FedloomError
from fedloom.tensors import Tensors
from tasks.registry import build_task

PLAIN = ("fedloom", "checkpointing", "padded")
PRIVATE = ("fedloom-private", "fedloom-own-passes", "opacus")
_LOSS_TOLERANCE = 1e-3
_MATMULS = (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_)

_own: dict[str, Any] = {}  # in a contender's process


@dataclass
class Runs:
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    peak_bytes: int = 0


def _open(name: str, model: str, batch_size: int, start: Tensors) -> None:
    torch.set_num_threads(1)
    if name.startswith("fedloom"):
        _own["contender"] = Fedloom(model, name in PRIVATE, not name.endswith("own-passes"))
    elif name == "opacus":
        _own["contender"] = PlainOpacus(model, batch_size)
    else:
        _own["contender"] = Stock(model, checkpointing=name == "checkpointing")
    _own["contender"].start_from(start)


def _step(rows: list[Row]) -> tuple[float, float, int]:
    seconds, loss = timed(lambda: _own["contender"].step(rows))
    return seconds, loss, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def _counted_step(rows: list[Row]) -> int:
    """The operations in the linear layers' products. Attention's are left out."""

    def in_place(_: Any, left: Any, right: Any, **__: Any) -> int:
        return int(2 * left[0] * left[1] * right[1])

    with FlopCounterMode(display=False, custom_mapping={_MATMULS[2]: in_place}) as counter:
        _own["contender"].step(rows)
    return sum(counter.get_flop_counts()["Global"].get(kind, 0) for kind in _MATMULS)


def race(names: tuple[str, ...], model: str, batches: list[list[Row]]) -> None:
    """The first batch only warms up."""
    tokenizer = load_tokenizer(model)
    encoded = [[encode(tokenizer, row) for row in batch] for batch in batches[1:]]
    lengths = [[len(one["labels"]) for one in batch] for batch in encoded]
    labels = sum(label != IGNORED for batch in encoded for one in batch for label in one["labels"])
    tokens = sum(map(sum, lengths))
    print(
        f"\n{len(lengths)} steps of {len(batches[0])} rows: {tokens:,} tokens, {labels:,} labels."
    )

    start = build_task(site_recipe(model, private=False)).initial_weights(0)
    runs, peaks = {name: Runs() for name in names}, []
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {n: stack.enter_context(ProcessPoolExecutor(1, spawn)) for n in names}
        for name, process in processes.items():
            process.submit(_open, name, model, len(batches[0]), start).result()
            process.submit(_step, batches[0]).result()
        for number, batch in enumerate(batches[1:]):
            for name in names if number % 2 else reversed(names):
                seconds, loss, runs[name].peak_bytes = processes[name].submit(_step, batch).result()
                runs[name].seconds.append(seconds)
                runs[name].losses.append(loss)
            peaks.append(matmul_peak())
        _print_table(runs, tokens)
        if names == PLAIN:
            _require_same_losses(runs)
            work = sum(processes[names[0]].submit(_counted_step, b).result() for b in batches[1:])
            rate = work / sum(runs[names[0]].seconds)
            print(
                f"Fedloom's matrix products: {rate / 1e9:.1f} GFLOP/s over the whole step, "
                f"{rate / median(peaks):.0%} of the matmul peak of "
                f"{spread([peak / 1e9 for peak in peaks], '.0f')}. They come to "
                f"{work / tokens / 1e6:.0f} MFLOP for each real token."
            )


def _print_table(runs: dict[str, Runs], tokens: int) -> None:
    ours = next(iter(runs.values())).seconds
    print("| Contender | Tokens a second | Times Fedloom's time | By step | Peak GB |")
    print("|---|---|---|---|---|")
    for name, run in runs.items():
        ratios = [theirs / own for theirs, own in zip(run.seconds, ours, strict=True)]
        print(
            f"| {name} | {tokens / sum(run.seconds):.0f} | {sum(run.seconds) / sum(ours):.2f} | "
            f"{spread(ratios, '.2f')} | {run.peak_bytes / 1e9:.1f} |",
            flush=True,
        )


def _require_same_losses(runs: dict[str, Runs]) -> None:
    by_step = zip(*(run.losses for run in runs.values()), strict=True)
    gap = max(max(losses) / min(losses) - 1 for losses in by_step)
    print(f"The largest relative difference between the contenders' losses at a step: {gap:.1e}.")
    if not gap <= _LOSS_TOLERANCE:
        sys.exit("These times cannot be compared, since the contenders do not train alike.")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("rows", type=Path, help="JSON Lines with instruction, input and output")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--steps", type=int, default=6, help="timed steps without privacy; 0 leaves them out")
    add("--private-steps", type=int, default=4, help="the same with DP-SGD")
    add("--private-batch", type=int, default=2 * BATCH_SIZE, help="rows in such a step")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    plans = (
        (PLAIN, arguments.steps, BATCH_SIZE),
        (PRIVATE, arguments.private_steps, arguments.private_batch),
    )
    try:
        for names, steps, size in plans:
            if steps > 0:
                rows = Referee(arguments.model).choose(arguments.rows, (steps + 1) * size, None)
                race(
                    names, arguments.model, [rows[n : n + size] for n in range(0, len(rows), size)]
                )
    except FedloomError as error:
        parser.error(str(error))


if __name__ == "__main__":
    main()
