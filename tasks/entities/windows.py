"""A text's words, and its tokens in overlapping windows that a model can read."""

import json
from dataclasses import dataclass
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
        found = tokenizer(
            row["text"],
            return_offsets_mapping=True,
            return_special_tokens_mask=True,
            split_special_tokens=True,
            verbose=False,
        )
        own = np.flatnonzero(np.logical_not(found["special_tokens_mask"]))
        tokens = torch.tensor(found["input_ids"], dtype=torch.long)
        if not len(own):  # the text has only characters that the tokenizer drops
            return cls([], [tokens] if len(tokens) else [], torch.zeros(2, 0, dtype=torch.long))
        opening, body, closing = tokens.tensor_split([own[0], own[-1] + 1])
        width = max_tokens - len(opening) - len(closing)
        count = 1 + int(np.ceil(max(len(body) - width, 0) / (width * (1 - _OVERLAP))))
        starts = np.linspace(0, max(len(body) - width, 0), count).round().astype(int)

        ends = np.maximum.accumulate([found["offset_mapping"][place][1] for place in own])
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


def _words(row: Row) -> list[tuple[int, int]]:
    if not row.get(WORDS):
        return word_places(row["text"])
    ends = json.loads(row[WORDS])
    return list(zip([0, *(end + 1 for end in ends[:-1])], ends, strict=True))
