"""Cuts a batch into micro-batches, with as little padding as the task allows."""

import math
from collections.abc import Sequence

_MAX_PADDING_SHARE = 0.2


def micro_batches(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Indices of like length, longest first. Only a lone one may exceed `max_tokens`."""
    batches: list[list[int]] = []
    real = 0
    for index in _longest_first(lengths):
        real += lengths[index]
        if batches:
            padded = lengths[batches[-1][0]] * (len(batches[-1]) + 1)
            if padded <= max_tokens and padded - real <= _MAX_PADDING_SHARE * padded:
                batches[-1].append(index)
                continue
        batches.append([index])
        real = lengths[index]
    return batches


def packed_batches(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Few, and of like size: a small last one would read all the weights for little work."""
    return list(filter(None, even_shares(lengths, -(-sum(lengths) // max_tokens), max_tokens)))


def even_shares(lengths: Sequence[int], count: int, limit: float = math.inf) -> list[list[int]]:
    """The longest first, each to the share that holds least, or to a new one past `limit`."""
    batches: list[list[int]] = [[] for _ in range(count)]
    sizes = [0] * count
    for index in _longest_first(lengths):
        if not sizes or 0 < min(sizes) > limit - lengths[index]:
            batches.append([])
            sizes.append(0)
        smallest = sizes.index(min(sizes))
        batches[smallest].append(index)
        sizes[smallest] += lengths[index]
    return batches


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
