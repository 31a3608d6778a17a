"""Numbers as digits in base 2^30, whose sums over sites are exact at any scale, masked or not.

A digit is a whole number within the range of a masked sum, so masks round nothing away.
"""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from fedloom.tensors import Tensors, TensorView

# Counts, floats (NaN for one that is withheld), or Fractions where floats would cancel.
Sums = dict[str, NDArray[Any]]

_BITS = 30
_FLOAT_DIGITS, _FRACTION_DIGITS = 6, 16  # half of them after the point


def as_digits(sums: Mapping[str, NDArray[Any]]) -> Tensors:
    """Raises OverflowError for a value that is too large."""
    return {name: torch.from_numpy(_digits(values)) for name, values in sums.items()}


def added_up(uploads: Iterable[TensorView]) -> Sums:
    totals: dict[str, NDArray[np.float64]] = {}
    for upload in uploads:
        totals = {name: totals.get(name, 0) + one.numpy() for name, one in upload.items()}
    # Under masks each upload is the sites' mean, so the total is whole only up to rounding.
    return {name: _number(digits.round()) for name, digits in totals.items()}


def _digits(values: NDArray[Any]) -> NDArray[np.float64]:
    if values.dtype.kind == "i":
        return values[..., None].astype(float)
    is_fraction = values.dtype == object
    withheld = np.zeros(values.shape) if is_fraction else np.isnan(values)
    rest, digits = np.where(withheld, 0, values), []
    for unit in _units(is_fraction):
        digits.append(np.trunc(rest / unit))
        if not (abs(digits[-1]) <= 2**_BITS).all():
            raise OverflowError("a sum is too large")
        rest = rest - digits[-1] * unit
    return np.stack([*digits, withheld], axis=-1).astype(float)


def _number(digits: NDArray[np.float64]) -> NDArray[Any]:
    if digits.shape[-1] == 1:
        return digits[..., 0].astype(np.int64)
    is_fraction = digits.shape[-1] > _FLOAT_DIGITS + 1
    whole = digits.astype(np.int64).astype(object) if is_fraction else digits
    total: Any = sum(whole[..., n] * unit for n, unit in enumerate(_units(is_fraction)))
    return np.asarray(total) if is_fraction else np.where(digits[..., -1], np.nan, total)


def _units(is_fraction: bool) -> list[Any]:
    """From the highest down."""
    half, two = (_FRACTION_DIGITS // 2, Fraction(2)) if is_fraction else (_FLOAT_DIGITS // 2, 2.0)
    return [two ** (_BITS * place) for place in reversed(range(-half, half))]
