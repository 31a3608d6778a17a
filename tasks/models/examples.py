"""Rows as a network takes them, and the outputs of frozen levels that are kept with them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch

from fedloom.tensors import Tensors, packed_digest, to_bytes
from tasks.models.batching import micro_batches

_BLOCK_ROWS = 128
_PASS_TOKENS = 1024


@dataclass(eq=False, slots=True)
class Prepared:
    input: Any
    target: Any
    length: int
    truncated: bool
    language: str | None
    block: "Block" = field(init=False, repr=False)
    place: int = field(init=False)  # in its block

    @property
    def label(self) -> int:
        """A classifier's target."""
        return int(self.target)


@dataclass(eq=False, slots=True)
class Block:
    """Rows whose frozen outputs are computed together, whichever of them is asked for first.

    The rounding then does not depend on what a worker happens to have met before. A private job
    encodes each row by itself, so there every row is a block.
    """

    examples: Sequence[Prepared]
    levels: tuple[str, ...] = ()  # the digests of those that `outputs` is the sum of
    outputs: torch.Tensor | None = None


Run = Callable[[Tensors, Sequence[Prepared]], torch.Tensor]  # a level's outputs for some examples


def in_blocks(examples: list[Prepared]) -> list[Prepared]:
    for start in range(0, len(examples), _BLOCK_ROWS):
        block = Block(examples[start : start + _BLOCK_ROWS])
        for place, example in enumerate(block.examples):
            example.block, example.place = block, place
    return examples


def label_counts(examples: Sequence[Any], labels: int) -> torch.Tensor:
    return torch.tensor([one.label for one in examples], dtype=torch.long).bincount(None, labels)


def in_passes(
    examples: Sequence[Prepared], run: Callable[[Sequence[Prepared]], torch.Tensor]
) -> torch.Tensor:
    parts = micro_batches([example.length for example in examples], _PASS_TOKENS)
    outputs = torch.cat([run([examples[index] for index in part]) for part in parts])
    return outputs[torch.tensor([index for part in parts for index in part]).argsort()]


class FrozenLevels:
    def __init__(self, levels: Sequence[Tensors], lasting: bool) -> None:
        self._levels = levels
        self._lasting = lasting

    def outputs(self, examples: Sequence[Prepared], run: Run) -> torch.Tensor | None:
        """Their sum. A lasting level meets each row only once."""
        if not self._levels:
            return None
        if not self._lasting:
            return torch.stack([run(level, examples) for level in self._levels]).sum(dim=0)
        return torch.stack([self._of_block(one.block, run)[one.place] for one in examples])

    def _of_block(self, block: Block, run: Run) -> torch.Tensor:
        if block.levels != self._digests:
            known = len(block.levels) if self._digests[: len(block.levels)] == block.levels else 0
            total = block.outputs if known else None
            for level in self._levels[known:]:
                outputs = in_passes(block.examples, partial(run, level))
                total = outputs if total is None else total + outputs
            block.levels, block.outputs = self._digests, total
        assert block.outputs is not None
        return block.outputs

    @cached_property
    def _digests(self) -> tuple[str, ...]:
        return tuple(packed_digest(to_bytes(level)) for level in self._levels)
