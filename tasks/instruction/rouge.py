"""ROUGE in any script. The library's own tokenizer keeps only a-z and 0-9."""

import unicodedata
from collections.abc import Sequence

import regex
from rouge_score.rouge_scorer import RougeScorer

# Scripts that put no spaces between words are compared character by character.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(
    rf"[{_UNSPACED}&&[\p{{L}}\p{{N}}]]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+",
    regex.VERSION1,
)


class _AnyScript:
    def tokenize(self, text: str) -> list[str]:
        words: list[str] = _WORD.findall(unicodedata.normalize("NFKC", text).casefold())
        return words


def rouge_f1(kind: str, responses: Sequence[str], references: Sequence[str]) -> list[float]:
    """`kind` is rouge1 or rougeL. No stemming, which would favour English."""
    scorer = RougeScorer([kind], tokenizer=_AnyScript())
    return [
        float(scorer.score(reference, response)[kind].fmeasure)
        for response, reference in zip(responses, references, strict=True)
    ]
