"""Judges synthetic text against real rows. Exact, and so only for whoever may read those rows."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean
from typing import Self

import torch

from fedloom.recipe import SiteRecipe
from fedloom.recipe.seeds import derive_seed
from tasks.base import Placement, Row
from tasks.classification.targets import hits, macro_f1
from tasks.models.pretrained import Pretrained
from tasks.synthesis.copies import Records
from tasks.synthesis.embedder import Embedder
from tasks.synthesis.entities import Tagger, entity_f1
from tasks.synthesis.transformer_classifier import transformer_logits
from tasks.synthesis.word_classifier import CodedText, WordClassifier, learn, logits_of

Texts = Sequence[CodedText]
Scores = dict[str, float | None]

_TEXTS_PER_BUCKET = 39  # of both sides together; with fewer, the clustering warns
_MAX_COMPARED = 2000  # real texts for MAUVE, entities and the transformer, which are slow


class Judge:
    def __init__(
        self, recipe: SiteRecipe, train: Texts, test: Texts, placement: Placement | None = None
    ) -> None:
        self._recipe = recipe
        self._train, self._test = train, test
        self._placement = placement or Placement()

    @classmethod
    def of_rows(
        cls, recipe: SiteRecipe, train: Sequence[Row], test: Sequence[Row], placement: Placement
    ) -> Self:
        reader = WordClassifier(recipe)
        return cls(recipe, reader.encode(train), reader.encode(test), placement)

    def compare(self, synthetic: Texts, pool: Texts) -> dict[str, Scores]:
        """The result beside its yardsticks. Those of its size also have its share of each code."""
        sizes = Counter(one.code for one in synthetic)
        judged = {
            "synthetic": synthetic,
            "random": random_part(pool, sizes, derive_seed(self._recipe.seed, "random part")),
            "pool": pool,
        }
        scores = {name: self.scores(texts) | self.copies(texts) for name, texts in judged.items()}
        if real := random_part(self._train, sizes, derive_seed(self._recipe.seed, "real part")):
            # Real texts that were not trained on show how often a match is chance.
            scores["real"] = self.scores(real) | self.copies(self._test)
        return scores

    def scores(self, texts: Texts) -> Scores:
        scores: Scores = {"rows": len(texts), "code_distance": code_distance(texts, self._train)}
        if not self._test:
            return scores
        scores |= self.usefulness(texts) | {"mauve": self._mauve(texts)}
        if self._tagger:
            scores["entity_f1"] = entity_f1(self._tagger, _strings(texts), _strings(self._compared))
        return scores

    def usefulness(self, texts: Texts) -> Scores:
        """On the real test rows, of a classifier that has learnt from `texts` alone."""
        if name := self._recipe.eval.classifier:
            test, files = self._compared, Pretrained(name, self._placement, key="eval.classifier")
            logits = transformer_logits(files, self._recipe, texts, test, self._placement.device)
        else:
            test = self._test
            logits = logits_of(learn(texts, len(self._recipe.task.labels)), test)
        codes = torch.tensor([one.code for one in test])
        return {"accuracy": fmean(hits(logits, codes)), "macro_f1": macro_f1(logits, codes)}

    def copies(self, texts: Texts) -> Scores:
        if not texts:
            return {}
        return {
            "copied": fmean(map(self._records.holds, _strings(texts))),
            "partly_copied": fmean(map(self._records.shares_a_stretch, _strings(texts))),
        }

    def copied_texts(self, texts: Texts) -> list[str]:
        records = self._records
        return [
            text
            for text in _strings(texts)
            if records.holds(text) or records.shares_a_stretch(text)
        ]

    def _mauve(self, texts: Texts) -> float | None:
        """Its value depends on the numbers of texts, so both sides get the same number."""
        from mauve import compute_mauve

        count = min(len(texts), len(self._compared))
        if count < _TEXTS_PER_BUCKET:
            return None
        ours = self._embedder.embed(random.Random(0).sample(_strings(texts), count))
        theirs = self._compared_vectors[:count]
        buckets = 2 * count // _TEXTS_PER_BUCKET
        return float(compute_mauve(ours.numpy(), theirs.numpy(), num_buckets=buckets).mauve)

    @cached_property
    def _compared(self) -> Texts:
        return random.Random(0).sample(list(self._test), min(len(self._test), _MAX_COMPARED))

    @cached_property
    def _compared_vectors(self) -> torch.Tensor:
        return self._embedder.embed(_strings(self._compared[: self._recipe.synthesis.pool]))

    @cached_property
    def _records(self) -> Records:
        return Records(_strings(self._train))

    @cached_property
    def _embedder(self) -> Embedder:
        return Embedder.of_recipe(self._recipe, self._placement)

    @cached_property
    def _tagger(self) -> Tagger | None:
        name = self._recipe.eval.tagger
        return Tagger(Pretrained(name, self._placement, key="eval.tagger")) if name else None


def random_part(texts: Texts, sizes: Mapping[int, int], seed: int) -> list[CodedText]:
    """At most `sizes[code]` texts of each code."""
    left, chosen = Counter(sizes), []
    for one in random.Random(seed).sample(list(texts), len(texts)):
        if left[one.code] > 0:
            left[one.code] -= 1
            chosen.append(one)
    return chosen


def code_distance(ours: Texts, theirs: Texts) -> float | None:
    """The total variation distance between the codes' shares: 0 if equal, 1 if disjoint."""
    if not ours or not theirs:
        return None
    left, right = (Counter(one.code for one in texts) for texts in (ours, theirs))
    return sum(abs(left[code] / len(ours) - right[code] / len(theirs)) for code in left | right) / 2


def _strings(texts: Texts) -> list[str]:
    return [one.text for one in texts]
