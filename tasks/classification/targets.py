"""What a classifier's outputs mean, where a row has one label and where it has any number."""

import json
from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedloom.recipe import TaskSettings
from fedloom.scores import ACCURACY, MACRO_F1, TOP_SHARE
from fedloom.scores.clinical import MICRO_F1
from tasks.columns import Row
from tasks.data.labels import Labels


class OneLabel:
    """A target is the number of the row's label."""

    answers = ("prediction", "probability", "probabilities")
    problem_type = "single_label_classification"
    lines_for_the_card = (
        "probabilities = torch.softmax(logits, dim=1)[0]\nprint(labels[probabilities.argmax()])"
    )

    def __init__(self, labels: Labels, settings: TaskSettings) -> None:
        self.labels, weights = labels, settings.label_weights
        self._weights = (
            torch.tensor([weights.get(n, 1.0) for n in labels.names]) if weights else None
        )

    def of_rows(self, rows: Sequence[Row]) -> list[tuple[Row, Any]]:
        """Without the rows whose label is not in the job's set."""
        return self.labels.known(rows)

    def made_up(self, number: int) -> Any:
        return number % 2

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(
            logits, targets, self._weights_for(logits), reduction="none"
        )

    def chances(self, logits: Tensor) -> Tensor:
        return logits.softmax(dim=1)

    def verdicts(self, logits: Tensor, targets: Tensor) -> Tensor:
        firsts = torch.tensor([self.labels.find(label) for label in self.labels.values])
        chances = (
            torch.zeros(logits.shape).double().index_add_(1, firsts, self.chances(logits.double()))
        )
        marks = torch.eye(len(firsts)).double()
        return torch.stack([chances, marks[targets], marks[firsts[logits.argmax(dim=1)]]], dim=1)

    def row_scores(self, logits: Tensor, targets: Tensor) -> dict[str, list[Any]]:
        return {ACCURACY.name: hits(logits, targets)}

    def pooled_scores(self, logits: Tensor, targets: Tensor) -> dict[str, float]:
        top_share = int(logits.argmax(dim=1).bincount().max()) / len(targets)
        return {MACRO_F1.name: macro_f1(logits, targets), TOP_SHARE: top_share}

    def pairs(self, logits: Tensor, targets: Tensor) -> list[tuple[Any, Any]]:
        return label_pairs(self.labels, logits, targets)

    def answer(self, chances: dict[str, float]) -> tuple[Any, ...]:
        best = max(chances, key=chances.__getitem__)
        return best, _rounded(chances)[best], _rounded(chances)

    def _weights_for(self, logits: Tensor) -> Tensor | None:
        return None if self._weights is None else self._weights.to(logits)


class SeveralLabels(OneLabel):
    """A target has a 1 for each of the row's labels. A label that is not listed is passed over."""

    answers = ("prediction", "probabilities")  # type: ignore[assignment]
    problem_type = "multi_label_classification"
    lines_for_the_card = (
        "probabilities = torch.sigmoid(logits)[0]\n"
        "print([label for label, one in zip(labels, probabilities) if one > 0.5])"
    )

    def of_rows(self, rows: Sequence[Row]) -> list[tuple[Row, Any]]:
        [column] = self.labels.columns
        return [(row, self._marks(self.labels.among(json.loads(row[column])))) for row in rows]

    def made_up(self, number: int) -> Any:
        return self._marks(range(number % 2 + 1))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = self._weights_for(logits)
        each = functional.binary_cross_entropy_with_logits(
            logits, targets.to(logits), pos_weight=weights, reduction="none"
        )
        return each.sum(dim=1)

    def chances(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def verdicts(self, logits: Tensor, targets: Tensor) -> Tensor:
        return torch.stack([self.chances(logits.double()), targets, logits > 0], dim=1)

    def row_scores(self, logits: Tensor, targets: Tensor) -> dict[str, list[Any]]:
        given = (logits > 0).float()
        parts = (2 * given * targets).sum(dim=1), (given + targets).sum(dim=1)
        return {MICRO_F1.name: torch.stack(parts, dim=1).tolist()}

    def pooled_scores(self, logits: Tensor, targets: Tensor) -> dict[str, float]:
        return {}

    def pairs(self, logits: Tensor, targets: Tensor) -> list[tuple[Any, Any]]:
        return [
            (self.labels.merged(chances), list(compress(self.labels.names, marks)))
            for chances, marks in zip(logits.sigmoid().tolist(), targets.tolist(), strict=True)
        ]

    def answer(self, chances: dict[str, float]) -> tuple[Any, ...]:
        return [label for label, chance in chances.items() if chance > 0.5], _rounded(chances)

    def _marks(self, numbers: Sequence[int]) -> Tensor:
        marks = torch.zeros(len(self.labels), dtype=torch.bool)
        marks[list(numbers)] = True
        return marks


def hits(logits: Tensor, labels: Tensor) -> list[float]:
    return (logits.argmax(dim=1) == labels).float().tolist()


def label_pairs(labels: Labels, logits: Tensor, numbers: Tensor) -> list[tuple[Any, Any]]:
    """For each example, each label's probability and its own label."""
    pairs = zip(logits.softmax(dim=1).tolist(), numbers.tolist(), strict=True)
    return [(labels.merged(chances), labels.name(number)) for chances, number in pairs]


def macro_f1(logits: Tensor, labels: Tensor) -> float:
    """Over the labels that occur among the rows, as a site need not hold them all."""
    predicted, size = logits.argmax(dim=1), logits.shape[1]
    right = labels[predicted == labels].bincount(minlength=size).double()
    held = labels.bincount(minlength=size)
    return (2 * right / (held + predicted.bincount(minlength=size)))[held > 0].mean().item()


def _rounded(chances: dict[str, float]) -> dict[str, float]:
    return {label: round(chance, 4) for label, chance in chances.items()}
