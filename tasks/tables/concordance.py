"""Harrell's C for each row, without going through all pairs."""

import numpy as np

from tasks.tables.frame import Counts, Floats, Marks


def concordant_pairs(times: Floats, events: Marks, risks: Floats) -> tuple[Floats, Floats]:
    """Of the pairs that each row is in: those in the right order, and all that can be compared.

    A pair needs an event before the other's time, or at the time at which the other is censored.
    Equal risks count half.
    """
    when = 2 * np.unique(times, return_inverse=True)[1] + ~events
    risk, size = np.unique(risks, return_inverse=True)[1], 2 * len(times)
    as_later = _after_higher(when[events], risk[events], when, risk)
    as_earlier = _after_higher(size - when, size - risk, size - when, size - risk) * events
    right, pairs = as_later + as_earlier
    return right, pairs


def _after_higher(times: Counts, risks: Counts, own_times: Counts, own_risks: Counts) -> Floats:
    """For each of `own`: how many earlier rows have a higher risk, and how many are earlier."""
    order = np.argsort(times)
    earlier, risks = np.searchsorted(times[order], own_times), risks[order]
    span, lower = max(risks.max(initial=0), own_risks.max(initial=0)) + 1, np.zeros(len(earlier))
    # The earlier rows are a few blocks whose sizes are powers of two, as in a Fenwick tree.
    for level in range(len(times).bit_length()):
        keys, block = (
            np.sort((np.arange(len(times)) >> level) * span + risks),
            (earlier >> level) - 1,
        )
        wanted = block * span + own_risks
        within = (np.searchsorted(keys, wanted) + np.searchsorted(keys, wanted, "right")) / 2
        lower += (within - (block << level)) * (earlier >> level & 1)
    return np.array([earlier - lower, earlier])
