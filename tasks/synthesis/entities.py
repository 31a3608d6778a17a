"""Entity-recognition F1: could one learn to find the entities of real text from the synthetic?

A pretrained tagger marks the entities in both. A small tagger learns from the marked synthetic
text alone, and must find the marked spans of the real text, each with its exact ends and type.
"""

import re
from collections.abc import Sequence
from functools import cache

import torch
from sklearn.feature_extraction import DictVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from transformers import AutoModelForTokenClassification

from tasks.models.pretrained import Pretrained

Words = tuple[str, ...]
Span = tuple[int, int, str]

_OUTSIDE = "O"


class Tagger:
    def __init__(self, files: Pretrained) -> None:
        self._files = files
        self._model, missing = files.weights(AutoModelForTokenClassification, dtype=torch.float32)
        if missing:
            raise files.refusal("is not trained to tag entities")
        self.tags = cache(self._tags)  # the real rows are met once for each set that is judged

    @torch.no_grad()
    def _tags(self, words: Words) -> list[str]:
        """By each word's first token. Words past the model's limit are outside any entity."""
        inputs = self._files.tokenizer(
            list(words),
            is_split_into_words=True,
            truncation=True,
            max_length=min(self._files.positions or 512, 512),
            return_tensors="pt",
        )
        guesses = self._model(**inputs).logits[0].argmax(dim=1).tolist()
        first = dict(reversed(list(zip(inputs.word_ids(), guesses, strict=True))))
        names = self._model.config.id2label
        return [names[first[n]] if n in first else _OUTSIDE for n in range(len(words))]


def entity_f1(tagger: Tagger, synthetic: Sequence[str], real: Sequence[str]) -> float | None:
    """None if the real texts hold no entity."""
    taught, tested = _split(synthetic), _split(real)
    wanted = [spans(tagger.tags(words)) for words in tested]
    if not any(wanted):
        return None
    tags = [tag for words in taught for tag in tagger.tags(words)]
    if len(set(tags)) < 2:
        return 0.0
    pupil = make_pipeline(DictVectorizer(), RidgeClassifier(alpha=0.1))
    pupil.fit([features for words in taught for features in _features(words)], tags)
    found = [spans(pupil.predict(_features(words)).tolist()) for words in tested]
    right = sum(len(ours & theirs) for ours, theirs in zip(found, wanted, strict=True))
    return 2 * right / (sum(map(len, found)) + sum(map(len, wanted)))


def spans(tags: Sequence[str]) -> set[Span]:
    """The start, end and type of each entity, from tags such as B-PER and I-PER."""
    found: list[Span] = []
    for place, tag in enumerate(tags):
        if tag == _OUTSIDE:
            continue
        kind = re.sub("^[BI]-", "", tag)
        if found and found[-1][1:] == (place, kind) and not tag.startswith("B-"):
            found[-1] = (found[-1][0], place + 1, kind)
        else:
            found.append((place, place + 1, kind))
    return set(found)


def _split(texts: Sequence[str]) -> list[Words]:
    return [words for text in texts if (words := tuple(re.findall(r"\w+|[^\w\s]", text)))]


def _features(words: Words) -> list[dict[str, str]]:
    padded = ("", *(word.casefold() for word in words), "")
    return [
        {
            "word": padded[place + 1],
            "before": padded[place],
            "after": padded[place + 2],
            "start": word[:3],
            "end": word[-3:],
            "shape": f"{word.istitle()}{word.isupper()}{word.isdigit()}{place == 0}",
        }
        for place, word in enumerate(words)
    ]
