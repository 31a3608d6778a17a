"""The default judge of synthetic text: logistic regression on TF-IDF weights of its words.

Words are hashed, so the classifier is a few tensors that can be sent to a site, and reading the
site's rows with it needs no pretrained model and no training there.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from torch.nn.functional import cross_entropy

from fedloom.errors import InputError
from fedloom.tensors import Layout, Tensors, find_defect
from tasks.base import Columns, Row, Task
from tasks.classification.targets import hits, label_pairs, macro_f1
from tasks.data.labels import Labels
from tasks.data.words import words_of

_COUNTER = HashingVectorizer(analyzer=words_of, alternate_sign=False, norm=None)
_NEVER = -30.0  # the logit of a code that the classifier has seen no text of


@dataclass(frozen=True, slots=True)
class CodedText:
    text: str
    code: int
    length = 1
    truncated = False
    language = None


def learn(texts: Sequence[CodedText], codes: int) -> Tensors:
    counts = _COUNTER.transform([one.text for one in texts])
    words = np.union1d(counts.indices, [0])  # never none, even for texts without a word
    weighting = TfidfTransformer().fit(counts[:, words])
    seen = sorted({one.code for one in texts})
    weight, bias = torch.zeros(codes, len(words)), torch.full([codes], _NEVER)
    bias[seen] = 0
    if len(seen) > 1:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.filterwarnings("ignore", "The number of unique classes")
            model = LogisticRegression(C=10, max_iter=300)
            model.fit(weighting.transform(counts[:, words]), [one.code for one in texts])
        rows = seen[-len(model.coef_) :]  # of two classes, only the second has a row
        weight[rows], bias[rows] = _tensor(model.coef_), _tensor(model.intercept_)
    idf = _tensor(weighting.idf_)
    return {"words": torch.from_numpy(words).long(), "idf": idf, "weight": weight, "bias": bias}


def logits_of(classifier: Tensors, texts: Sequence[CodedText]) -> torch.Tensor:
    counts = _COUNTER.transform([one.text for one in texts])[:, classifier["words"].numpy()]
    features = normalize(counts.multiply(classifier["idf"].numpy()).tocsr())
    return _tensor(features @ classifier["weight"].numpy().T) + classifier["bias"]


class WordClassifier(Task):
    """Reads rows as texts with their codes, and scores what `learn` has made on them."""

    _classifier: Tensors

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.recipe.task)

    @property
    def columns(self) -> Columns:
        return Columns.of(["text"], labels=self.labels.columns)

    def encode(self, rows: Sequence[Row]) -> list[CodedText]:
        return [CodedText(row["text"], code) for row, code in self.labels.known(rows)]

    def dummy_examples(self) -> list[CodedText]:
        return [CodedText("a b", 0)]

    def load(self, weights: Tensors, training: bool) -> Tensors:
        """Checked in full, since a shape that failed on some rows only would tell of them."""
        words, codes = weights.get("words", torch.zeros(0)), len(self.labels)
        count = words.numel()
        expected: Layout = {
            "words": ((count,), torch.long),
            "idf": ((count,), torch.float32),
            "weight": ((codes, count), torch.float32),
            "bias": ((codes,), torch.float32),
        }
        if defect := find_defect(weights, expected):
            raise InputError(f"The classifier cannot be used: {defect}.")
        if not (
            count and words[0] >= 0 and (words.diff() > 0).all() and words[-1] < _COUNTER.n_features
        ):
            raise InputError("The classifier cannot be used: its words are not in order and range.")
        self._classifier = weights
        return weights

    def losses(self, examples: Sequence[CodedText]) -> torch.Tensor:
        return cross_entropy(*self._logits_and_codes(examples), reduction="none")

    def predictions(self, examples: Sequence[CodedText]) -> list[tuple[Any, Any]]:
        return label_pairs(self.labels, *self._logits_and_codes(examples))

    def extra_scores(self, examples: Sequence[CodedText]) -> dict[str, list[float]]:
        return {"accuracy": hits(*self._logits_and_codes(examples))}

    def pooled_scores(self, examples: Sequence[CodedText]) -> dict[str, float]:
        return {"macro_f1": macro_f1(*self._logits_and_codes(examples))}

    def _logits_and_codes(self, texts: Sequence[CodedText]) -> tuple[torch.Tensor, torch.Tensor]:
        return logits_of(self._classifier, texts), torch.tensor([one.code for one in texts])


def _tensor(values: Any) -> torch.Tensor:
    return torch.tensor(np.asarray(values), dtype=torch.float32)
