"""What every classifier shares. One of your own subclasses it, with `build` and `prepare`."""

from abc import abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import nn

from fedloom.recipe.task_kinds import Ability
from fedloom.scores import ACCURACY, Score
from fedloom.scores.by_label import Verdicts
from tasks.base import Columns, Row, Task, targets_of
from tasks.classification.augmentation import augmented
from tasks.classification.targets import OneLabel, SeveralLabels
from tasks.data.labels import Labels
from tasks.models.examples import Prepared, in_blocks
from tasks.models.network import Network


class Classifier(Task):
    """`targets` says what an example's target is, and what the outputs mean."""

    inputs: ClassVar[tuple[str, ...]] = ("text",)  # the columns that `prepare` reads
    images: ClassVar[tuple[str, ...]] = ()  # those of them that hold an image file's bytes
    numbers: ClassVar[tuple[str, ...]] = ()  # and those that must hold a number

    scores: ClassVar[tuple[Score, ...]] = (ACCURACY,)
    offers: ClassVar[tuple[Ability, ...]] = ("levels", "head")
    labelled = True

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
        plain = Columns.of(self.inputs, labels=labels, numbers=self.numbers, images=self.images)
        return plain.in_shape("label-lists") if self.recipe.task.multi_label else plain

    @cached_property
    def targets(self) -> OneLabel:
        kind = SeveralLabels if self.recipe.task.multi_label else OneLabel
        return kind(self.labels, self.recipe.task)

    @property
    def answers(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.targets.answers

    def build_model(self) -> nn.Module:
        return self.build(len(self.labels))

    def loss(self, outputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return self.targets.loss(outputs, targets)

    def check(self, languages: Collection[str]) -> None:
        self.labels.require_choice()
        super().check(languages)

    def encode(self, rows: Sequence[Row]) -> list[Prepared]:
        """Leaves out the rows whose label is not in the job's set."""
        return in_blocks([self._example(row, label) for row, label in self.targets.of_rows(rows)])

    def dummy_examples(self) -> list[Prepared]:
        made_up = self.targets.made_up
        return in_blocks([self._example(self.dummy_row(n), made_up(n)) for n in range(3)])

    def as_trained_on(self, pixels: torch.Tensor) -> torch.Tensor:
        """With train.augment, unless they are scored or a frozen level reads them."""
        is_step = self.is_training and torch.is_grad_enabled()
        return augmented(pixels, self.recipe.train.augment if is_step else ())

    def predictions(self, examples: Sequence[Prepared]) -> list[tuple[Any, Any]]:
        """Each label's probability, and the row's own label or labels."""
        return self.targets.pairs(self.fixed_outputs(examples), targets_of(examples))

    def extra_scores(self, examples: Sequence[Prepared]) -> dict[str, list[Any]]:
        return self.targets.row_scores(self.fixed_outputs(examples), targets_of(examples))

    def pooled_scores(self, examples: Sequence[Prepared]) -> dict[str, float]:
        return self.targets.pooled_scores(self.fixed_outputs(examples), targets_of(examples))

    def verdicts(self, examples: Sequence[Prepared]) -> Verdicts:
        """What the clinical scores are counted from."""
        return self.targets.verdicts(self.fixed_outputs(examples), targets_of(examples)).numpy()

    def classify(self, rows: Sequence[Row]) -> torch.Tensor:
        """The loaded predictor's probability of each label, for each row."""
        return self.targets.chances(self.outputs_for(rows))

    def predict(self, rows: Sequence[Row], max_new_tokens: int) -> list[dict[str, Any]]:
        each = map(self.labels.merged, self.classify(rows).tolist())
        return [dict(zip(self.answers, self.targets.answer(one), strict=True)) for one in each]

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
