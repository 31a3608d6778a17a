"""A text's words, and its tokens in overlapping windows that a model can read."""

import json
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch

from tasks.columns import Row
from tasks.data.rows.entities import WORDS
from tasks.data.words import word_places

_OVERLAP = 0.25  # of a window


@dataclass(frozen=True, slots=True)
class Windowed:
    words: list[tuple[int, int]]  # where each starts and ends in the text
    windows: list[torch.Tensor]  # of tokens, with the model's own at both ends
    # For each word, its first token: the window in which that has most context, and its place.
    readings: torch.Tensor

    @classmethod
    def of(cls, row: Row, tokenizer: Any, max_tokens: int) -> Self:
        words = _words(row)
        body, ends = _tokens(row["text"], [start for start, _ in words], tokenizer)
        frame = tokenizer("a", return_special_tokens_mask=True)
        own = np.flatnonzero(np.logical_not(frame["special_tokens_mask"]))
        opening, _, closing = torch.tensor(frame["input_ids"]).tensor_split([own[0], own[-1] + 1])
        if not len(body):  # the text has only characters that the tokenizer drops
            return cls([], [], torch.zeros(2, 0, dtype=torch.long))
        width = max_tokens - len(opening) - len(closing)
        count = 1 + int(np.ceil(max(len(body) - width, 0) / (width * (1 - _OVERLAP))))
        starts = np.linspace(0, max(len(body) - width, 0), count).round().astype(int)

        firsts = ends.searchsorted([start for start, _ in words], "right").clip(max=len(body) - 1)
        borders = (starts[:-1] + width + starts[1:]) / 2  # the middles of the overlaps
        chosen = borders.searchsorted(firsts, "right")
        readings = torch.from_numpy(np.stack([chosen, len(opening) + firsts - starts[chosen]]))
        return cls(
            words, [torch.cat([opening, body[s : s + width], closing]) for s in starts], readings
        )

    @property
    def length(self) -> int:
        return sum(map(len, self.windows))


def _tokens(text: str, starts: list[int], tokenizer: Any) -> tuple[torch.Tensor, Any]:
    """And where each ends. The text is read in pieces where one token would hold two words."""

    def read(first: int, past: int) -> list[tuple[int, int, int]]:
        found = tokenizer(
            text[first:past],
            add_special_tokens=False,
            return_offsets_mapping=True,
            split_special_tokens=True,
            verbose=False,
        )
        pairs = zip(found["input_ids"], found["offset_mapping"], strict=True)
        return [(token, first + start, first + end) for token, (start, end) in pairs]

    tokens = read(0, len(text))
    within = {n for _, start, end in tokens for n in range(start + 1, end) if text[start:n].strip()}
    if cuts := sorted(within.intersection(starts)):
        tokens = [one for ends in pairwise([0, *cuts, len(text)]) for one in read(*ends)]
    numbers = torch.tensor([token for token, _, _ in tokens], dtype=torch.long)
    return numbers, np.maximum.accumulate([end for _, _, end in tokens])


def _words(row: Row) -> list[tuple[int, int]]:
    if not row.get(WORDS):
        return word_places(row["text"])
    ends = json.loads(row[WORDS])
    return list(zip([0, *(end + 1 for end in ends[:-1])], ends, strict=True))
