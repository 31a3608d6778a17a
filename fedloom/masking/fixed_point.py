"""Tensors and figures as whole numbers, whose sums are exact in any order.

A site scales its tensors by its share of the cohort, so the sum has the range of a single site's.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch

from fedloom.masking.masks import Vector
from fedloom.tensors import Layout, Tensors
from fedloom.tensors.lora import is_a, is_b

# The bulk of a model takes 32 bits. A head, a variance or a count can be far larger, and takes 64.
NARROW_SCALE, WIDE_SCALE = 2.0**26, 2.0**30
_NARROW_RANGE, _WIDE_RANGE = 31.0, 2.0**31
_BULK = 2**20  # values in one tensor

_FIGURE_BYTES, _FIGURE_SCALE, _FIGURE_RANGE = 32, 2**64, 2**160
_CHECK_BYTES = 32  # of zeros, which stay zero in the sum only if all masks have cancelled


def lanes(layout: Layout) -> tuple[list[str], list[str]]:
    """The names of the narrow tensors and of the wide ones."""
    narrow = {n for n, (shape, _) in layout.items() if _is_narrow(n, math.prod(shape))}
    return sorted(narrow), sorted(layout.keys() - narrow)


def lane_sizes(layout: Layout) -> tuple[int, int]:
    narrow, wide = (sum(math.prod(layout[n][0]) for n in names) for names in lanes(layout))
    return narrow, wide


def out_of_range(changes: Tensors, figures: Sequence[float]) -> str | None:
    """The name of what would make a sum wrap."""
    for name, tensor in changes.items():
        most = _NARROW_RANGE if _is_narrow(name, tensor.numel()) else _WIDE_RANGE
        if not (tensor.abs() <= most).all():
            return name
    return None if all(abs(figure) < _FIGURE_RANGE for figure in figures) else "a figure"


def whole_numbers(changes: Tensors, share: float) -> Tensors:
    return {
        name: (tensor.double() * (share * scale_of(name, tensor.numel()))).round_().long()
        for name, tensor in changes.items()
    }


def scale_of(name: str, values: int) -> float:
    return NARROW_SCALE if _is_narrow(name, values) else WIDE_SCALE


def encode(numbers: Tensors, sizes: tuple[int, int], figures: Sequence[float]) -> Vector:
    """A site without `numbers` fills lanes of these `sizes` with zeros."""
    narrow, wide = np.zeros(sizes[0], np.int32), np.zeros(sizes[1], "<i8")
    layout = {name: (tuple(one.shape), one.dtype) for name, one in numbers.items()}
    for lane, names in zip((narrow, wide), lanes(layout), strict=True):
        if names:
            np.concatenate([numbers[n].flatten().numpy() for n in names], out=lane)
    scaled = (round(figure * _FIGURE_SCALE) for figure in figures)
    slots = b"".join(one.to_bytes(_FIGURE_BYTES, "little", signed=True) for one in scaled)
    packed, signs = wide.tobytes() + slots, _sign_bits(len(wide), len(figures))
    # Flipping each slot's sign bit and taking those bits away again lets slots borrow and carry.
    number = (int.from_bytes(packed, "little") ^ signs) - signs
    return Vector(narrow.view(np.uint32), number, len(packed) + _CHECK_BYTES)


def decode(total: Vector, layout: Layout, figures: int) -> tuple[Tensors, list[float]] | None:
    """In float64. None if the masks have not cancelled."""
    wide = lane_sizes(layout)[1]
    signs = _sign_bits(wide, figures)
    packed = Vector(total.words, (total.number + signs) ^ signs, total.number_bytes).tail()
    if any(packed[-_CHECK_BYTES:]):
        return None
    values = (
        total.words.view(np.int32) / NARROW_SCALE,
        np.frombuffer(packed, "<i8", wide) / WIDE_SCALE,
    )
    tensors: Tensors = {}
    for lane, names in zip(values, lanes(layout), strict=True):
        parts = torch.from_numpy(lane).split([math.prod(layout[name][0]) for name in names])
        tensors |= {name: parts[n].view(layout[name][0]) for n, name in enumerate(names)}
    slots = range(8 * wide, len(packed) - _CHECK_BYTES, _FIGURE_BYTES)
    whole = (int.from_bytes(packed[at : at + _FIGURE_BYTES], "little", signed=True) for at in slots)
    return dict(sorted(tensors.items())), [one / _FIGURE_SCALE for one in whole]


def byte_count(sizes: tuple[int, int], figures: int) -> int:
    return 4 * sizes[0] + 8 * sizes[1] + _FIGURE_BYTES * figures + _CHECK_BYTES


def _is_narrow(name: str, values: int) -> bool:
    return is_a(name) or is_b(name) or (values >= _BULK and name.endswith(".weight"))


def _sign_bits(wide: int, figures: int) -> int:
    slots = (bytes(7) + b"\x80") * wide + (bytes(_FIGURE_BYTES - 1) + b"\x80") * figures
    return int.from_bytes(slots, "little")
