"""A classifier's examples, and the outputs of frozen levels that are kept with them."""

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
class Labelled:
    input: Any
    label: int
    length: int
    truncated: bool
    language: str | None
    block: "Block" = field(init=False, repr=False)
    place: int = field(init=False)  # in its block


@dataclass(eq=False, slots=True)
class Block:
    """Rows whose frozen outputs are computed together, whichever of them is asked for first.

    The rounding then does not depend on what a worker happens to have met before. A private job
    encodes each row by itself, so there every row is a block.
    """

    examples: Sequence[Labelled]
    levels: tuple[str, ...] = ()  # the digests of those that `logits` is the sum of
    logits: torch.Tensor | None = None


Run = Callable[[Tensors, Sequence[Labelled]], torch.Tensor]  # a level's logits for some examples


def in_blocks(examples: list[Labelled]) -> list[Labelled]:
    for start in range(0, len(examples), _BLOCK_ROWS):
        block = Block(examples[start : start + _BLOCK_ROWS])
        for place, example in enumerate(block.examples):
            example.block, example.place = block, place
    return examples


def in_passes(
    examples: Sequence[Labelled], run: Callable[[Sequence[Labelled]], torch.Tensor]
) -> torch.Tensor:
    parts = micro_batches([example.length for example in examples], _PASS_TOKENS)
    outputs = torch.cat([run([examples[index] for index in part]) for part in parts])
    return outputs[torch.tensor([index for part in parts for index in part]).argsort()]


class FrozenLevels:
    def __init__(self, levels: Sequence[Tensors], lasting: bool) -> None:
        self._levels = levels
        self._lasting = lasting

    def logits(self, examples: Sequence[Labelled], run: Run) -> torch.Tensor | None:
        """Their sum. A lasting level meets each row only once."""
        if not self._levels:
            return None
        if not self._lasting:
            return torch.stack([run(level, examples) for level in self._levels]).sum(dim=0)
        return torch.stack([self._of_block(one.block, run)[one.place] for one in examples])

    def _of_block(self, block: Block, run: Run) -> torch.Tensor:
        if block.levels != self._digests:
            known = len(block.levels) if self._digests[: len(block.levels)] == block.levels else 0
            total = block.logits if known else None
            for level in self._levels[known:]:
                logits = in_passes(block.examples, partial(run, level))
                total = logits if total is None else total + logits
            block.levels, block.logits = self._digests, total
        assert block.logits is not None
        return block.logits

    @cached_property
    def _digests(self) -> tuple[str, ...]:
        return tuple(packed_digest(to_bytes(level)) for level in self._levels)
