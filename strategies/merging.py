"""The arithmetic of merging LoRA adapters. Nothing here knows of Flower, sites or rounds.

The target of every rule is the exact mean M = sum_i w_i B_i A_i, which no rule ever forms: for a
7B model it is a 4096 x 4096 matrix per layer. The adapters may have different ranks.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedloom.lora import at_rank, factor_names, is_a, is_b, rank_of
from fedloom.tensors import Tensors


@dataclass(frozen=True)
class Merged:
    adapter: Tensors
    # |M - BA| / |M| in the Frobenius norm over all layers; None where M is unknown.
    error: float | None


Merge = Callable[[Sequence[Tensors], Sequence[float], int], Merged]


def average_factors(adapters: Sequence[Tensors], weights: Sequence[float], rank: int) -> Merged:
    """FedIT: averages A and B separately, lower ranks padded with zeros."""
    mean = weighted_mean([at_rank(adapter, rank) for adapter in adapters], weights)
    missed = total = 0.0
    for b_name, a_name in factor_names(mean):
        left, right = _stack(adapters, weights, b_name, a_name)
        total += _squared_norm(left, right)
        missed += _squared_norm(
            torch.cat([left, -mean[b_name].float()], dim=1),
            torch.cat([right, mean[a_name].float()]),
        )
    return Merged(mean, _relative(missed, total))


def average_b(adapters: Sequence[Tensors], weights: Sequence[float], rank: int) -> Merged:
    """FFA-LoRA: all sites hold the same frozen A, so the mean of B is exact."""
    mean = weighted_mean([at_rank(adapter, rank) for adapter in adapters], weights)
    widest = at_rank(max(adapters, key=rank_of), rank)
    return Merged(mean | {name: a for name, a in widest.items() if is_a(name)}, 0.0)


def average_a(adapters: Sequence[Tensors], weights: Sequence[float], rank: int) -> Merged:
    """FedSA-LoRA: averages each row of A over the sites that hold it.

    Counting absent rows as zeros would shrink them under the private B that was fitted to them.
    """
    mean = weighted_mean([at_rank(adapter, rank) for adapter in adapters], weights)
    held = torch.zeros(rank, 1)
    for adapter, weight in zip(adapters, weights, strict=True):
        held[: rank_of(adapter)] += weight
    held[held == 0] = 1
    rows = {name: (a / held).to(a.dtype) for name, a in mean.items() if is_a(name)}
    return Merged(mean | rows, None)


def truncate_exact_mean(adapters: Sequence[Tensors], weights: Sequence[float], rank: int) -> Merged:
    """The best rank-`rank` form of M, strongest component first.

    Where all sites hold the same A this loses nothing, and is FedSVD's refactoring.
    """
    others = [{n: t for n, t in a.items() if not is_a(n) and not is_b(n)} for a in adapters]
    merged = weighted_mean(others, weights)
    missed = total = 0.0
    for b_name, a_name in factor_names(adapters[0]):
        b, a, strengths = best_low_rank(*_stack(adapters, weights, b_name, a_name), rank)
        dtype = adapters[0][a_name].dtype
        merged[b_name], merged[a_name] = b.to(dtype), a.to(dtype)
        energy = strengths.double().square()
        missed += float(energy[rank:].sum())
        total += float(energy.sum())
    return Merged(merged, _relative(missed, total))


MERGES: dict[str, Merge] = {
    "average": average_factors,
    "frozen-a": average_b,
    "svd": truncate_exact_mean,
    "fedsvd": truncate_exact_mean,
    "shared-a": average_a,
}


def best_low_rank(left: Tensor, right: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """B and A whose product is closest to `left @ right`, and all its singular values.

    The singular values go into B alone. Split between the factors, an empty direction would be
    zero in both, and no gradient could ever revive it.
    """
    left_basis, left_core = torch.linalg.qr(left)
    right_basis, right_core = torch.linalg.qr(right.T)
    u, strengths, v_transposed = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
    b = left_basis @ (u[:, :rank] * strengths[:rank])
    a = v_transposed[:rank] @ right_basis.T
    spare = rank - a.shape[0]  # a layer can be narrower than the rank
    return pad(b, (0, spare)), pad(a, (0, 0, 0, spare)), strengths


def weighted_mean(models: Sequence[Tensors], weights: Sequence[float]) -> Tensors:
    """Sums in the order given and in at least float32. The weights must add up to 1."""
    mean = {}
    for name, first in models[0].items():
        total = torch.zeros(first.shape, dtype=torch.promote_types(first.dtype, torch.float32))
        for model, weight in zip(models, weights, strict=True):
            total.add_(model[name], alpha=weight)
        mean[name] = total.to(first.dtype)
    return mean


def _stack(
    adapters: Sequence[Tensors], weights: Sequence[float], b_name: str, a_name: str
) -> tuple[Tensor, Tensor]:
    """Thin matrices whose product is one layer's M. Adapters with the same A share a block."""
    lefts: list[Tensor] = []
    rights: list[Tensor] = []
    block_of: dict[int, int] = {}
    for adapter, weight in zip(adapters, weights, strict=True):
        a = adapter[a_name].float()
        # A glance at the first row finds the candidate without comparing every pair.
        block = block_of.setdefault(hash((a.shape, *a[0, :8].tolist())), len(rights))
        if block < len(rights) and torch.equal(rights[block], a):
            lefts[block].add_(adapter[b_name], alpha=weight)
        else:
            lefts.append(adapter[b_name].float() * weight)
            rights.append(a)
    return torch.cat(lefts, dim=1), torch.cat(rights)


def _squared_norm(left: Tensor, right: Tensor) -> float:
    """|left @ right|^2, in float64 because a small error is a difference of large terms."""
    left, right = left.double(), right.double()
    if left.shape[1] > min(left.shape[0], right.shape[1]):  # with many sites, dense is smaller
        return float((left @ right).square().sum())
    return max(0.0, float(((left.T @ left) * (right @ right.T)).sum()))


def _relative(missed: float, total: float) -> float:
    return math.sqrt(missed / total) if total > 0 else 0.0
