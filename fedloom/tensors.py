"""Named tensors: the form in which weights are trained, sent, merged and stored."""

import hashlib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import safetensors.torch
import torch

Tensors = dict[str, torch.Tensor]
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]


@dataclass
class Snapshot:
    """State that outlives a process: JSON values and labelled sets of tensors."""

    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, Tensors] = field(default_factory=dict)


def layout_of(tensors: Tensors) -> Layout:
    return {name: (tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}


def byte_size(tensors: Tensors) -> int:
    return sum(tensor.nbytes for tensor in tensors.values())


def to_bytes(tensors: Tensors) -> bytes:
    # Copied, because safetensors refuses tensors that share memory or skip through it.
    dense = torch.contiguous_format
    return safetensors.torch.save({n: t.clone(memory_format=dense) for n, t in tensors.items()})


def from_bytes(packed: bytes) -> Tensors:
    try:
        tensors = safetensors.torch.load(packed)
    except safetensors.SafetensorError as error:
        raise ValueError(f"the tensors cannot be read: {error}") from error
    # Copied so that they are aligned like freshly computed tensors: matrix routines round
    # differently on unaligned memory, and a resumed job must repeat an unbroken one exactly.
    # Sorted, so that nothing depends on the order in which a sender listed them.
    return {name: tensor.clone() for name, tensor in sorted(tensors.items())}


@lru_cache(maxsize=2)  # a request and its reply: each is named in the store, audit and signature
def packed_digest(packed: bytes) -> str:
    return hashlib.sha256(packed).hexdigest()


def find_defect(tensors: Tensors, expected: Layout) -> str | None:
    """Why `tensors` cannot be used as an update, or None if they can."""
    if missing := sorted(expected.keys() - tensors.keys()):
        return f"{missing[0]} is missing"
    if unexpected := sorted(tensors.keys() - expected.keys()):
        return f"{unexpected[0]!r} was not asked for"
    for name, (shape, dtype) in expected.items():
        tensor = tensors[name]
        if tuple(tensor.shape) != shape:
            return f"{name} has shape {tuple(tensor.shape)}, not {shape}"
        if tensor.dtype != dtype:
            return f"{name} has type {tensor.dtype}, not {dtype}"
        if not tensor.isfinite().all():
            return f"{name} holds NaN or infinite values"
    return None
