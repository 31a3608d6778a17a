"""Passes through the model that fit its device's memory."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch

from fedloom.recipe import DEFAULT_MICRO_BATCH_TOKENS
from tasks.base import Example, LargeModel, Task
from tasks.models import devices
from tasks.models.batching import micro_batches, packed_batches
from tasks.models.out_of_memory import is_out_of_memory, release_memory

_PACKED_TOKENS = 768  # the default on a CPU where there is no padding
_MOST_TOKENS = 16_384  # larger passes make no matrix product faster
_USABLE_SHARE = 0.8  # the allocator loses the rest between its blocks
# Beside a pass: the optimiser's two moments, the batch's sum, a unit's sum and its clipped copy.
_COPIES_OF_TRAINED = 5

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capacity:
    tokens: int | None = None  # that a pass may have; None if unknown
    holds_any_row: bool = True


_capacities: WeakKeyDictionary[Task, Capacity] = WeakKeyDictionary()


def measure_capacity(task: Task, is_private: bool = False) -> Capacity:
    """Trains on a made-up row of the greatest length, once for each model on a GPU.

    No real row is involved, so what follows from this tells nothing of a site's data. It
    overwrites the trainable weights.
    """
    # A private job is refused for lack of room, and the memory may have been freed since.
    if task not in _capacities or (is_private and not _capacities[task].holds_any_row):
        _capacities[task] = (
            _measure(task, is_private) if isinstance(task, LargeModel) else Capacity()
        )
    return _capacities[task]


def pass_tokens(task: Task, wanted: int | None) -> int:
    """`wanted` is the recipe's limit, if it sets one."""
    limits = [limit for limit in (wanted, _capacities.get(task, Capacity()).tokens) if limit]
    return min(limits, default=_PACKED_TOKENS if task.packs() else DEFAULT_MICRO_BATCH_TOKENS)


def plan_passes(task: Task, examples: Sequence[Example], wanted: int | None) -> list[list[int]]:
    cut = packed_batches if task.packs() else micro_batches
    return cut([example.length for example in examples], pass_tokens(task, wanted))


def _measure(task: LargeModel, is_private: bool) -> Capacity:
    if (limit := devices.claim_memory(task.placement.device)) is None:
        return Capacity()
    use = _use_by_longest_row(task, limit, is_private)
    if use is None and task.save_memory():
        _log.info("Gradient checkpointing is on, as the longest row does not fit without it.")
        use = _use_by_longest_row(task, limit, is_private)
    if use is None:
        return Capacity(holds_any_row=False)
    before, peak = use
    rows = max(int(_USABLE_SHARE * (limit - before) / max(peak - before, 1)), 1)
    rows = 2 ** (rows.bit_length() - 1)  # so that a little more or less memory changes nothing
    return Capacity(min(rows * task.longest_example().length, _MOST_TOKENS))


def _use_by_longest_row(task: LargeModel, limit: int, is_private: bool) -> tuple[int, int] | None:
    trained = list(task.load(task.initial_weights(0), training=not is_private).values())

    def train() -> None:
        task.losses([task.longest_example()]).sum().backward()

    try:
        ballast = [torch.empty_like(p.requires_grad_()) for p in trained * _COPIES_OF_TRAINED]
        before, peak = devices.memory_use(task.placement.device, train)
        if peak - before <= _USABLE_SHARE * (limit - before):
            return before, peak
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    finally:
        ballast = []  # noqa: F841
        for parameter in trained:
            parameter.grad = None
    release_memory()
    return None
