"""The arithmetic of merging LoRA adapters. Nothing here knows of Flower, sites or rounds.

The target of every rule is the exact mean M = sum_i w_i B_i A_i, which is formed only where it
is smaller than the sites' factors: for a 7B model it is a 4096 x 4096 matrix per layer. The
adapters may have different ranks, and are read one layer at a time.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedloom.tensors import Tensors, TensorView
from fedloom.tensors.lora import at_rank, factor_names, is_a, is_b, rank_of, tensor_at_rank

_GRAM_COLUMNS = 512
_JITTER = 1e-12


@dataclass(frozen=True)
class Merged:
    adapter: Tensors
    # |M - BA| / |M| in the Frobenius norm over all layers; None where M is unknown.
    error: float | None


Merge = Callable[[Sequence[TensorView], Sequence[float], int], Merged]


def average_factors(adapters: Sequence[TensorView], weights: Sequence[float], rank: int) -> Merged:
    """FedIT: averages A and B separately, lower ranks padded with zeros."""
    mean = weighted_mean(adapters, weights, rank)
    missed = total = 0.0
    for b_name, a_name in factor_names(mean):
        left, right = _stack(adapters, weights, b_name, a_name)
        whole, rest = _squared_norms(left, right, mean[b_name].float(), mean[a_name].float())
        total, missed = total + whole, missed + rest
    return Merged(mean, _relative(missed, total))


def average_b(adapters: Sequence[TensorView], weights: Sequence[float], rank: int) -> Merged:
    """FFA-LoRA: all sites hold the same frozen A, so the mean of B is exact."""
    mean = weighted_mean(adapters, weights, rank)
    widest = at_rank(max(adapters, key=rank_of), rank)
    return Merged(mean | {name: a for name, a in widest.items() if is_a(name)}, 0.0)


def average_a(adapters: Sequence[TensorView], weights: Sequence[float], rank: int) -> Merged:
    """FedSA-LoRA: averages each row of A over the sites that hold it.

    Counting absent rows as zeros would shrink them under the private B that was fitted to them.
    """
    mean = weighted_mean(adapters, weights, rank)
    held = torch.zeros(rank, 1)
    for adapter, weight in zip(adapters, weights, strict=True):
        held[: rank_of(adapter)] += weight
    held[held == 0] = 1
    rows = {name: (a / held).to(a.dtype) for name, a in mean.items() if is_a(name)}
    return Merged(mean | rows, None)


def truncate_exact_mean(
    adapters: Sequence[TensorView], weights: Sequence[float], rank: int
) -> Merged:
    """The best rank-`rank` form of M, strongest component first.

    Where all sites hold the same A this loses nothing, and is FedSVD's refactoring.
    """
    others = [name for name in adapters[0] if not is_a(name) and not is_b(name)]
    merged = {name: _mean_of(name, adapters, weights, None) for name in others}
    missed = total = 0.0
    for b_name, a_name in factor_names(adapters[0]):
        b, a, energy = best_low_rank(*_stack(adapters, weights, b_name, a_name), rank)
        dtype = adapters[0][a_name].dtype
        merged[b_name], merged[a_name] = b.to(dtype), a.to(dtype)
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
    """B and A whose product is closest to `left @ right`, and its squared singular values.

    The singular values go into B alone. Split between the factors, an empty direction would be
    zero in both, and no gradient could ever revive it.
    """
    if len(right) > rank:
        return _strongest_components(left, right, rank)
    left_basis, left_core = torch.linalg.qr(left)
    right_basis, right_core = torch.linalg.qr(right.T)
    u, strengths, v_transposed = torch.linalg.svd(left_core @ right_core.T, full_matrices=False)
    b, a = left_basis @ (u * strengths), v_transposed @ right_basis.T
    spare = rank - a.shape[0]  # a layer can be narrower than the rank
    return pad(b, (0, spare)), pad(a, (0, 0, 0, spare)), strengths.double().square()


def weighted_mean(
    models: Sequence[TensorView], weights: Sequence[float], rank: int | None = None
) -> Tensors:
    """Sums in the order given and in at least float32. The weights must add up to 1."""
    return {name: _mean_of(name, models, weights, rank) for name in models[0]}


def _mean_of(
    name: str, models: Sequence[TensorView], weights: Sequence[float], rank: int | None
) -> Tensor:
    total = None
    for model, weight in zip(models, weights, strict=True):
        tensor = tensor_at_rank(name, model[name], rank) if rank else model[name]
        if total is None:
            dtype = tensor.dtype
            total = torch.zeros(tensor.shape, dtype=torch.promote_types(dtype, torch.float32))
        total.add_(tensor, alpha=weight)
    assert total is not None
    return total.to(dtype)


def _strongest_components(left: Tensor, right: Tensor, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """From the two Gram matrices, which is several times quicker than two QR decompositions.

    With left' left = C C', M has the singular values and the rows' space of the small C' right.
    Nothing is inverted, so the factors may be of any rank, zero included. B is then M's exact
    projection on A, so an error in the Gram matrices can only cost in the choice of A.
    """
    of_left = _gram(left.T)
    of_left.diagonal().mul_(1 + _JITTER).add_(1e-200)  # Cholesky needs it positive definite
    root = torch.linalg.cholesky(of_left)
    energy, directions = torch.linalg.eigh(root.T @ _gram(right) @ root)
    mixes = (root @ directions[:, -rank:].flip(1)).T
    mixes /= mixes.abs().amax(dim=1, keepdim=True).clamp(min=1e-300)  # into float32's range
    a = torch.linalg.qr((mixes.float() @ right).T).Q.T.contiguous()
    return left @ (right @ a.T), a, energy.flip(0).clamp(min=0)


def _gram(rows: Tensor) -> Tensor:
    """`rows @ rows.T` in float64, since squaring halves the digits."""
    count, half = len(rows), len(rows) // 2
    gram = torch.zeros(count, count, dtype=torch.float64)
    for part in rows.split(_GRAM_COLUMNS, dim=1):  # small enough to stay in the cache
        part = part.double()
        gram[:half].addmm_(part[:half], part.T)
        gram[half:, half:].addmm_(part[half:], part[half:].T)
    gram[half:, :half] = gram[:half, half:].T
    return gram


def _stack(
    adapters: Sequence[TensorView], weights: Sequence[float], b_name: str, a_name: str
) -> tuple[Tensor, Tensor]:
    """Matrices whose product is one layer's M, with no more components than M's smaller side.

    Adapters with the same A share a block.
    """
    lefts: list[Tensor] = []
    rights: list[Tensor] = []
    block_of: dict[int, int] = {}
    dense, components = None, 0
    for adapter, weight in zip(adapters, weights, strict=True):
        b, a = adapter[b_name], adapter[a_name].float()
        # A glance at the first row finds the candidate without comparing every pair.
        block = block_of.setdefault(hash((a.shape, *a[0, :8].tolist())), len(rights))
        if block < len(rights) and torch.equal(rights[block], a):
            lefts[block].add_(b, alpha=weight)
        elif dense is not None:
            dense.addmm_(b.float(), a, alpha=weight)
        else:
            lefts.append(b.float() * weight)
            rights.append(a)
            if (components := components + len(a)) > min(len(b), a.shape[1]):
                dense = torch.cat(lefts, dim=1) @ torch.cat(rights)
                lefts, rights = [], []
    if dense is None:
        return torch.cat(lefts, dim=1), torch.cat(rights)
    rows, columns = dense.shape
    return (dense, torch.eye(columns)) if columns <= rows else (torch.eye(rows), dense)


def _squared_norms(left: Tensor, right: Tensor, b: Tensor, a: Tensor) -> tuple[float, float]:
    """|M|^2 and |M - BA|^2, where M is `left @ right`."""
    terms = _gram(torch.cat([left, -b], dim=1).T) * _gram(torch.cat([right, a]))
    return max(0.0, float(terms[: len(right), : len(right)].sum())), max(0.0, float(terms.sum()))


def _relative(missed: float, total: float) -> float:
    return math.sqrt(missed / total) if total > 0 else 0.0
