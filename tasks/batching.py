"""Cuts a batch into micro-batches of like length, since padding is the main waste in training."""

from collections.abc import Sequence

_MAX_PADDING_SHARE = 0.2


def micro_batches(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Indices into `lengths`, longest first. Only a lone example may exceed `max_tokens`."""
    batches: list[list[int]] = []
    real = 0
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        real += lengths[index]
        if batches:
            padded = lengths[batches[-1][0]] * (len(batches[-1]) + 1)
            if padded <= max_tokens and padded - real <= _MAX_PADDING_SHARE * padded:
                batches[-1].append(index)
                continue
        batches.append([index])
        real = lengths[index]
    return batches
