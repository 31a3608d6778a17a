"""The words of a text in any script, without case, spacing or punctuation."""

import unicodedata

import regex

# Scripts that put no spaces between words go character by character.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(
    rf"[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+",
    regex.VERSION1,
)
_WORD_OR_MARK = regex.compile(rf"{_WORD.pattern}|\S", regex.VERSION1)


def words_of(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def word_places(text: str) -> list[tuple[int, int]]:
    """Where each starts and ends. Here a mark of punctuation is a word too."""
    return [found.span() for found in _WORD_OR_MARK.finditer(text)]
