"""Finds texts that repeat a record, whole or in a long stretch."""

from collections.abc import Iterable, Iterator

from tasks.data.words import words_of

STRETCH = 8  # words in a row


class Records:
    def __init__(self, texts: Iterable[str]) -> None:
        self._whole = {words_of(text) for text in texts} - {()}
        self._stretches = {hash(run) for words in self._whole for run in _stretches(words)}

    def holds(self, text: str) -> bool:
        return words_of(text) in self._whole

    def shares_a_stretch(self, text: str) -> bool:
        return any(hash(run) in self._stretches for run in _stretches(words_of(text)))


def _stretches(words: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    return (words[start : start + STRETCH] for start in range(len(words) - STRETCH + 1))
