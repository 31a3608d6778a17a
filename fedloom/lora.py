"""LoRA adapters as named tensors, under the names that PEFT saves.

A layer's update is scale * B @ A, with B of shape (out, rank) and A of shape (rank, in). Every
site uses the same scale, alpha / lora.rank, whatever its own rank. Dropping or zero-padding
components then leaves the others' effect as it was, and the scale cancels out of every merge.
"""

from collections.abc import Sequence

import torch
from torch.nn.functional import pad

from fedloom.catalog import MergeRule
from fedloom.tensors import Tensors

_A, _B = ".lora_A.", ".lora_B."


def is_a(name: str) -> bool:
    return _A in name


def is_b(name: str) -> bool:
    return _B in name


def factor_names(adapter: Tensors) -> list[tuple[str, str]]:
    """The names of (B, A) for each adapted layer."""
    return [(name.replace(_A, _B), name) for name in adapter if is_a(name)]


def rank_of(adapter: Tensors) -> int:
    """0 for weights without any LoRA factors."""
    return next((tensor.shape[0] for name, tensor in adapter.items() if is_a(name)), 0)


def summed(adapters: Sequence[Tensors]) -> Tensors:
    """One adapter, of their ranks together, whose update is the sum of theirs."""
    names = adapters[0] if adapters else ()
    return {name: torch.cat([a[name] for a in adapters], dim=int(is_b(name))) for name in names}


def at_rank(adapter: Tensors, rank: int) -> Tensors:
    """The adapter's first `rank` components, padded with zeros if it has fewer."""
    resized = dict(adapter)
    for name, tensor in adapter.items():
        if is_a(name) and tensor.shape[0] != rank:
            resized[name] = pad(tensor, (0, 0, 0, rank - tensor.shape[0]))
        elif is_b(name) and tensor.shape[1] != rank:
            resized[name] = pad(tensor, (0, rank - tensor.shape[1]))
    return resized


def trained_part(adapter: Tensors, rule: MergeRule) -> Tensors:
    return {name: tensor for name, tensor in adapter.items() if rule.trains_a or not is_a(name)}


def private_part(adapter: Tensors, rule: MergeRule) -> Tensors:
    return {name: tensor for name, tensor in adapter.items() if rule.private_b and is_b(name)}


def uploaded_part(adapter: Tensors, rule: MergeRule) -> Tensors:
    private = private_part(adapter, rule)
    trained = trained_part(adapter, rule)
    return {name: tensor for name, tensor in trained.items() if name not in private}
