"""ROUGE in any script. The library's own tokenizer keeps only a-z and 0-9."""

from collections.abc import Sequence

from rouge_score.rouge_scorer import RougeScorer

from tasks.data.words import words_of


class _AnyScript:
    def tokenize(self, text: str) -> list[str]:
        return list(words_of(text))


def rouge_f1(kind: str, responses: Sequence[str], references: Sequence[str]) -> list[float]:
    """`kind` is rouge1 or rougeL. No stemming, which would favour English."""
    scorer = RougeScorer([kind], tokenizer=_AnyScript())
    return [
        float(scorer.score(reference, response)[kind].fmeasure)
        for response, reference in zip(responses, references, strict=True)
    ]
