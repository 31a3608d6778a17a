"""One label's scores, from counts of rows without it and with it.

`counts` is of shape (..., 2, cells). Along a curve its cells rise in probability, and `chances` has
theirs. In a confusion table they are the rows that were not given the label, and those that were.
Noisy counts stay negative, which avoids a bias.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_TENTHS = np.arange(1, 10) / 10


def auroc(counts: Array, chances: Array) -> Any:
    without, held = np.moveaxis(counts, -2, 0)
    below = without.cumsum(axis=-1) - without / 2  # a tie counts half
    return (below * held).sum(axis=-1) / (without.sum(axis=-1) * held.sum(axis=-1))


def auprc(counts: Array, chances: Array) -> Any:
    without, held = np.moveaxis(counts[..., ::-1], -2, 0)
    precision = held.cumsum(axis=-1) / np.maximum((without + held).cumsum(axis=-1), 1e-12)
    return (precision.clip(0, 1) * held).sum(axis=-1) / held.sum(axis=-1)


def calibration_error(counts: Array, chances: Array) -> Any:
    return abs(calibration_gaps(counts, chances)).sum(axis=-1)


def calibration_gaps(counts: Array, chances: Array) -> Any:
    """For each tenth of the probabilities: rows with the label less those expected, over all."""
    rows = counts.sum(axis=-2)
    return (counts[..., 1, :] - chances * rows) @ in_tenths(chances) / rows.sum(-1, keepdims=True)


def in_tenths(chances: Array) -> Array:
    """Adds cells up by the tenth that they are in, as a matrix."""
    return np.eye(10)[tenth_of(chances)]


def tenth_of(chances: Array) -> NDArray[np.intp]:
    return _TENTHS.searchsorted(chances)


def sensitivity(counts: Array, chances: Array) -> Any:
    return counts[..., 1, 1] / counts[..., 1, :].sum(axis=-1)


def specificity(counts: Array, chances: Array) -> Any:
    return counts[..., 0, 0] / counts[..., 0, :].sum(axis=-1)


def macro_f1(counts: Array, chances: Array) -> Any:
    return 2 * counts[..., 1, 1] / (counts[..., 1, :] + counts[..., :, 1]).sum(axis=-1)


OF_CURVES = {one.__name__: one for one in (auroc, auprc, calibration_error)}
OF_CONFUSION = {one.__name__: one for one in (sensitivity, specificity, macro_f1)}
FIGURES = OF_CURVES | OF_CONFUSION
