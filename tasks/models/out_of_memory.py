"""Telling that a device has run out of memory, and going on in smaller passes."""

import gc
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch

Result = TypeVar("Result")

_OUT_OF_MEMORY = ("can't allocate memory", "CUDA error: out of memory", "_STATUS_ALLOC_FAILED")

_log = logging.getLogger(__name__)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's allocator and CUDA's libraries report it as a plain RuntimeError."""
    is_named = isinstance(error, RuntimeError) and any(t in str(error) for t in _OUT_OF_MEMORY)
    return is_named or isinstance(error, MemoryError | torch.OutOfMemoryError)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()  # does nothing in a process that has used no GPU


def in_passes(
    parts: Sequence[Sequence[int]], work: Callable[[Sequence[int]], Result], divisible: bool = True
) -> Iterator[tuple[Sequence[int], Result]]:
    """Each part with its result. One that runs out of memory comes as two halves instead.

    `work` must leave no trace when it fails. A lone row that does not fit is an error, and is
    never skipped.
    """
    waiting = list(reversed(parts))
    while waiting:
        part = waiting.pop()
        try:
            result = work(part)
        except Exception as error:
            if not (is_out_of_memory(error) and divisible and len(part) > 1):
                raise
        else:
            yield part, result
            del result  # before the next pass needs the memory
            continue
        release_memory()  # only now: the error's traceback held the pass's tensors
        _log.warning("A pass ran out of memory and is halved. Lower train.micro_batch_tokens.")
        waiting += [part[len(part) // 2 :], part[: len(part) // 2]]
