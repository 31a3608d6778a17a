"""Merging eight rank-16 adapters of a 7B model's shape, against a dense mean and a low-rank SVD.

    python benchmarks/merge_speed.py [--threads 1] [--repeats 3] [--dense-blocks 1]

Every linear layer of Llama-2-7B's 32 blocks is adapted, and each site has an A of its own. Fedloom
merges all blocks, as a round does: it reads the uploads from the spool and checks the result. The
dense contender gets its factors from memory, and is timed on a few blocks and scaled up.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median
from typing import TypeVar

import torch

from fedloom.runtime.allocator import keep_freed_memory
from fedloom.tensors import Tensors, byte_size
from fedloom.tensors.lora import factor_names
from strategies.merger import Merger
from strategies.upload_store import UploadStore

SITES, RANK, BLOCKS, WIDTH, INNER = 8, 16, 32, 4096, 11008
LAYERS = dict.fromkeys(("q", "k", "v", "o"), (WIDTH, WIDTH)) | {
    "gate": (INNER, WIDTH),
    "up": (INNER, WIDTH),
    "down": (WIDTH, INNER),
}
DRIFT = 0.3  # of each site's factors from the global ones, as a share of their size

Result = TypeVar("Result")


def random_adapter() -> Tensors:
    adapter = {}
    for block in range(BLOCKS):
        for layer, (rows, columns) in LAYERS.items():
            adapter[f"{block}.{layer}.lora_A.weight"] = torch.randn(RANK, columns) / 64
            adapter[f"{block}.{layer}.lora_B.weight"] = torch.randn(rows, RANK) / 64
    return adapter


def dense_merge(uploads: Sequence[Tensors]) -> Tensors:
    """Its mean is one product of the stacked factors, the quickest way to form it."""
    merged = {}
    for b, a in factor_names(uploads[0]):
        u, strengths, v = torch.svd_lowrank(dense_mean(uploads, b, a), q=RANK)
        merged[b], merged[a] = u * strengths, v.T
    return merged


def dense_mean(uploads: Sequence[Tensors], b: str, a: str) -> torch.Tensor:
    left = torch.cat([upload[b] / len(uploads) for upload in uploads], dim=1)
    return left @ torch.cat([upload[a] for upload in uploads])


def error_of(merged: Tensors, uploads: Sequence[Tensors]) -> float:
    """On the first layer."""
    b, a = factor_names(uploads[0])[0]
    mean = dense_mean(uploads, b, a).double()
    return math.sqrt((mean - merged[b] @ merged[a]).square().sum() / mean.square().sum())


def timed(work: Callable[[], Result], scale: float = 1.0) -> tuple[Result, float, float]:
    wall, cpu = time.perf_counter(), time.process_time()
    result = work()
    return result, (time.perf_counter() - wall) * scale, (time.process_time() - cpu) * scale


def spread(values: Sequence[float]) -> str:
    return f"{median(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--dense-blocks", type=int, default=1, choices=range(1, BLOCKS + 1))
    asked = parser.parse_args()
    torch.set_num_threads(asked.threads)
    torch.manual_seed(0)
    keep_freed_memory()  # as a coordinator does

    model, merger, upload_store = (
        random_adapter(),
        Merger("svd", "equal"),
        UploadStore(Path(tempfile.gettempdir())),
    )
    uploads = {
        f"site-{n}": upload_store.keep(
            {k: model[k] + DRIFT * t for k, t in random_adapter().items()}
        )
        for n in range(SITES)
    }
    names = list(model)[: asked.dense_blocks * 2 * len(LAYERS)]
    in_memory = [{name: upload[name] for name in names} for upload in uploads.values()]

    ours, dense = [], []
    for _ in range(asked.repeats):
        merged, *seconds = timed(lambda: merger.merge(model, uploads, merger.weights([*uploads])))
        ours.append(seconds)
        reference, *seconds = timed(lambda: dense_merge(in_memory), BLOCKS / asked.dense_blocks)
        dense.append(seconds)

    print(f"{SITES} adapters of {byte_size(model) / 1e6:.0f} MB. Threads: {asked.threads}.")
    print(f"The dense times are those of {asked.dense_blocks} of {BLOCKS} blocks, scaled up.")
    for column, clock in enumerate(("Wall", "CPU")):
        pairs = [(one[column], other[column]) for one, other in zip(ours, dense, strict=True)]
        print(
            f"{clock} seconds: Fedloom {spread([a for a, _ in pairs])}, dense "
            f"{spread([b for _, b in pairs])}, ratio {spread([b / a for a, b in pairs])}"
        )
    errors = [error_of(adapter, in_memory) for adapter in (merged.adapter, reference)]
    print(f"Distance from the exact mean: Fedloom {errors[0]:.6f}, dense {errors[1]:.6f}")


if __name__ == "__main__":
    main()
