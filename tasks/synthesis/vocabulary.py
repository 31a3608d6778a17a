"""The words that sites count for each code. They are the generator's own, and so are public."""

import math
import zlib
from typing import Any

import torch

from tasks.data.words import words_of

MOST_CELLS = 2**21  # of codes times words, which makes a reply of 8 MB

_FULL_LENGTH = 5


def number_of(word: str) -> int:
    """A word travels as this, so that a weak site needs no tokenizer."""
    return zlib.crc32(word.encode())


def weight_of(word: str) -> float:
    """Short words are common and say little, so they get less of a row's bounded norm."""
    return min(len(word) / _FULL_LENGTH, 1.0) ** 2


def row_weights(text: str, places: dict[int, int]) -> tuple[dict[int, float], float]:
    """What a text adds to each word's place, and the factor that gave it a norm of at most 1."""
    known = {places[n]: weight_of(w) for w in words_of(text) if (n := number_of(w)) in places}
    factor = 1 / max(math.hypot(*known.values()), 1.0)
    return {place: factor * weight for place, weight in known.items()}, factor


class Vocabulary:
    """The tokens that are a whole word, in the tokenizer's order and without regard to case."""

    def __init__(self, tokenizer: Any, codes: int) -> None:
        first = tokenizer.encode("a", add_special_tokens=False)
        texts = tokenizer.batch_decode([[*first, token] for token in range(len(tokenizer))])
        found: dict[str, int] = {}
        tokens = {}
        for token, text in enumerate(texts):
            words = words_of(text)
            is_word = len(words) == 2 and text.replace(" ", "").isalnum()
            if is_word and (words[1] in found or len(found) < MOST_CELLS // codes):
                tokens[token] = found.setdefault(words[1], len(found))
        self.tokens = torch.tensor(list(tokens), dtype=torch.long)
        self.word_of_token = torch.tensor(list(tokens.values()), dtype=torch.long)
        self.numbers = torch.tensor([number_of(word) for word in found], dtype=torch.long)
        self.weights = torch.tensor([weight_of(word) for word in found])


def places_of(numbers: torch.Tensor) -> dict[int, int]:
    return {number: place for place, number in enumerate(numbers.tolist())}
