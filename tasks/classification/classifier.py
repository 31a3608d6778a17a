"""What every classifier shares. One of your own subclasses it, with `build` and `prepare`."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from fedloom.recipe.task_kinds import Ability
from fedloom.scores import ACCURACY, Score
from tasks.base import Columns, Row, Task, targets_of
from tasks.classification.scores import hits, label_pairs, pooled
from tasks.data.labels import Labels
from tasks.models.examples import Prepared, in_blocks
from tasks.models.network import Network


class Classifier(Task):
    """An example's target is the number of its label."""

    inputs: ClassVar[tuple[str, ...]] = ("text",)  # the columns that `prepare` reads
    images: ClassVar[tuple[str, ...]] = ()  # those of them that hold an image file's bytes
    numbers: ClassVar[tuple[str, ...]] = ()  # and those that must hold a number

    scores: ClassVar[tuple[Score, ...]] = (ACCURACY,)
    offers: ClassVar[tuple[Ability, ...]] = ("levels", "head")
    labelled = True
    answers = ("prediction", "probability", "probabilities")

    @abstractmethod
    def build(self, classes: int) -> nn.Module:
        """A new network that ends in a linear layer with `classes` outputs."""

    @abstractmethod
    def prepare(self, row: Row) -> Any: ...

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.recipe.task)

    @cached_property
    def columns(self) -> Columns:
        labels = self.recipe.task.label_columns
        return Columns.of(self.inputs, labels=labels, numbers=self.numbers, images=self.images)

    def build_model(self) -> nn.Module:
        return self.build(len(self.labels))

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return cross_entropy(outputs, targets, reduction="none")

    def check(self, languages: Collection[str]) -> None:
        self.labels.require_choice()
        super().check(languages)

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        """Leaves out the rows whose label is not in the job's set."""
        return in_blocks([self._example(row, label) for row, label in self.labels.known(rows)])

    def dummy_examples(self) -> list[Prepared]:
        return in_blocks([self._example(self.dummy_row(n), n % 2) for n in range(3)])

    def predictions(self, examples: Sequence[Prepared]) -> list[tuple[Any, Any]]:
        return label_pairs(self.labels, self.fixed_outputs(examples), targets_of(examples))

    def extra_scores(self, examples: Sequence[Prepared]) -> dict[str, list[float]]:
        return {"accuracy": hits(self.fixed_outputs(examples), targets_of(examples))}

    def pooled_scores(self, examples: Sequence[Prepared]) -> dict[str, float]:
        return pooled(self.fixed_outputs(examples), targets_of(examples))

    def classify(self, rows: Sequence[Row]) -> torch.Tensor:
        """The loaded predictor's probability of each label, for each row."""
        return self._outputs_for(rows).softmax(dim=1)

    def predict(self, rows: Sequence[Row], max_new_tokens: int) -> list[dict[str, Any]]:
        lines = []
        for chances in map(self.labels.merged, self.classify(rows).tolist()):
            best = max(chances, key=chances.__getitem__)
            rounded = {label: round(chance, 4) for label, chance in chances.items()}
            lines.append(dict(zip(self.answers, (best, rounded[best], rounded), strict=True)))
        return lines

    def head_alone(self, seed: int) -> "Classifier":
        """Its last layer as a task, on the features that it has at the start from that `seed`."""
        from tasks.classification.head import Head  # which is a classifier itself

        if seed not in self._heads:
            self._heads.clear()
            self._heads[seed] = Head(self.recipe, self.placement, self, seed)
        return self._heads[seed]

    def head_input(self, example: Prepared) -> torch.Tensor:
        """Of a task that `head_alone` has given."""
        found: torch.Tensor = example.input
        return found

    def features(self, examples: Sequence[Prepared]) -> torch.Tensor:
        """What the last layer reads, under the loaded weights."""
        return self._running.features(examples)

    @cached_property
    def _heads(self) -> dict[int, "Classifier"]:
        return {}

    @cached_property
    def _running(self) -> Network:
        return Network(self.network, self._tensors, self.outputs, len(self.labels))
