"""Cuts a batch into micro-batches, with as little padding as the task allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:  # the base itself cuts batches
    from tasks.base import Example, Reader

_MAX_PADDING_SHARE = 0.2


@runtime_checkable
class Packing(Protocol):
    def packs(self) -> bool:
        """Whether a pass now would put its examples in one row, without padding."""


def packs(reader: Reader) -> bool:
    return isinstance(reader, Packing) and reader.packs()


def passes_for(reader: Reader, examples: Sequence[Example], max_tokens: int) -> list[list[int]]:
    """Indices into `examples`. Only a lone example may exceed `max_tokens`."""
    lengths = [example.length for example in examples]
    return (packed_batches if packs(reader) else micro_batches)(lengths, max_tokens)


def micro_batches(lengths: Sequence[int], max_tokens: int) -> list[list[int]]:
    """Of like length, longest first."""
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
    batches: list[list[int]] = [[] for _ in range(-(-sum(lengths) // max_tokens))]
    sizes = [0] * len(batches)
    for index in _longest_first(lengths):
        if not sizes or 0 < min(sizes) > max_tokens - lengths[index]:
            batches.append([])
            sizes.append(0)
        smallest = sizes.index(min(sizes))
        batches[smallest].append(index)
        sizes[smallest] += lengths[index]
    return [batch for batch in batches if batch]


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])
