"""LoRA adapters as named tensors, under the names that PEFT saves.

A layer's update is scale * B @ A, with B of shape (out, rank) and A of shape (rank, in). Every
site uses the same scale, alpha / lora.rank, whatever its own rank. Dropping or zero-padding
components then leaves the others' effect as it was, and the scale cancels out of every merge.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from fedloom.recipe.merge_rules import MergeRule
from fedloom.tensors import Tensors, TensorView

_A, _B = ".lora_A.", ".lora_B."


def is_a(name: str) -> bool:
    return _A in name


def is_b(name: str) -> bool:
    return _B in name


def factor_names(adapter: TensorView) -> list[tuple[str, str]]:
    """The names of (B, A) for each adapted layer."""
    return [(name.replace(_A, _B), name) for name in adapter if is_a(name)]


def rank_of(adapter: TensorView) -> int:
    """0 for weights without any LoRA factors."""
    return next((adapter[name].shape[0] for name in adapter if is_a(name)), 0)


def summed(adapters: Sequence[Tensors]) -> Tensors:
    """One adapter, of their ranks together, whose update is the sum of theirs."""
    names = adapters[0] if adapters else ()
    return {name: torch.cat([a[name] for a in adapters], dim=int(is_b(name))) for name in names}


def moved_alike(adapter: Tensors, before: Tensors, after: Tensors) -> Tensors:
    """`adapter`, changed as `before` was. A stays, so B·A gets all of the change that A spans."""
    moved = {n: t + after[n] - before[n] for n, t in adapter.items() if not (is_a(n) or is_b(n))}
    for b, a in factor_names(adapter):
        back = torch.linalg.pinv(adapter[a])
        change = after[b] @ (after[a] @ back) - before[b] @ (before[a] @ back)
        moved[b] = adapter[b] + change
    return adapter | moved


def at_rank(adapter: TensorView, rank: int) -> Tensors:
    return {name: tensor_at_rank(name, tensor, rank) for name, tensor in adapter.items()}


def tensor_at_rank(name: str, tensor: torch.Tensor, rank: int) -> torch.Tensor:
    """A factor's first `rank` components as a view, or padded with zeros if it has fewer."""
    side = int(is_b(name))
    if not (is_a(name) or is_b(name)) or tensor.shape[side] == rank:
        return tensor
    if (lacking := rank - tensor.shape[side]) < 0:
        return tensor.narrow(side, 0, rank)
    return pad(tensor, (0, lacking) if side else (0, 0, 0, lacking))


def trained_part(adapter: Tensors, rule: MergeRule) -> Tensors:
    return {name: tensor for name, tensor in adapter.items() if rule.trains_a or not is_a(name)}


def private_part(adapter: Tensors, rule: MergeRule) -> Tensors:
    return {name: tensor for name, tensor in adapter.items() if rule.private_b and is_b(name)}


def uploaded_part(adapter: Tensors, rule: MergeRule) -> Tensors:
    private = private_part(adapter, rule)
    trained = trained_part(adapter, rule)
    return {name: tensor for name, tensor in trained.items() if name not in private}
