"""A method's only way to the site's rows: fit, check and score, for the span of one request."""

import random
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

from client_app.premises import Premises
from client_app.training import Fit, Penalty, draw_batches, measure_losses, train
from fedloom.files import replacing_folder
from fedloom.messages import Instructions, Scores, SplitCount
from fedloom.seeds import derive_seed
from fedloom.site_folder import SPLITS
from fedloom.tensors import Snapshot, Tensors
from tasks.base import Example


@dataclass(frozen=True)
class Answer:
    """What a method wants to say. The gate adds what the site measured."""

    state: Literal["done", "paused", "abstained"] = "done"
    upload: Tensors = field(default_factory=dict)
    best_round: int | None = None


class Site:
    def __init__(self, premises: Premises, instructions: Instructions, state: Snapshot) -> None:
        self.recipe = instructions.recipe
        self.state = state  # the method's to change; committed together with the reply
        self.measured: dict[str, Any] = {}  # fields of `Report`
        self._premises = premises
        self._asked = instructions
        self._task = premises.task(instructions)
        self._splits = premises.examples(instructions, self._task)

    @property
    def can_train(self) -> bool:
        return bool(self._splits["train"])

    def fit(
        self,
        weights: Tensors,
        trainable: Collection[str],
        *,
        steps: int | None = None,
        penalty: Penalty | None = None,
        moments: Tensors | None = None,
    ) -> Fit:
        """One round of training. Its rows and dropout follow from seed, site and round."""
        examples, settings = self._splits["train"], self.recipe.train
        steps = steps or settings.steps
        first = (self._asked.round - 1) * steps
        drawn = draw_batches(len(examples), settings.batch_size, first, steps, self._seed("order"))
        fit = train(
            self._task,
            weights,
            [[examples[row] for row in batch] for batch in drawn],
            settings,
            trainable=trainable,
            seed=self._seed("dropout", self._asked.stage, self._asked.round),
            penalty=penalty,
            moments=moments,
        )
        self.measured |= {
            "train_rows": len(examples),
            "steps": fit.steps,
            "tokens": fit.tokens,
            "train_seconds": fit.seconds,
            "train_loss": fit.loss,
        }
        return fit

    def check(self, weights: Tensors, max_rows: int | None = None) -> float | None:
        """The validation loss, on the same rows at every check. None if the site has none."""
        examples = self._sample("validation", max_rows or self.recipe.eval.max_rows)
        if not examples:
            return None
        loss = self.measured["validation_loss"] = fmean(self._losses(weights, examples))
        return loss

    def score(self, weights: Tensors) -> None:
        """Measures the test scores, overall and by language, and counts the rows."""
        self.measured["splits"] = {split: _count(self._splits[split]) for split in SPLITS}
        examples = self._sample("test", self.recipe.eval.test_rows)
        if not examples:
            return
        values = {"loss": self._losses(weights, examples)} | self._task.extra_scores(examples)
        by_language = defaultdict(list)
        for row, example in enumerate(examples):
            if example.language:
                by_language[self._premises.language_label(example.language)].append(row)
        self.measured["scores"] = _means(values, range(len(examples)))
        self.measured["languages"] = {
            language: _means(values, rows) for language, rows in sorted(by_language.items())
        }

    def keep(self, weights: Tensors) -> None:
        """Saves the site's own predictor in its own folder."""
        with replacing_folder(self._premises.folder.adapter(self._asked.job)) as folder:
            self._task.export(weights, folder)

    def _losses(self, weights: Tensors, examples: Sequence[Example]) -> list[float]:
        return measure_losses(self._task, weights, examples, self.recipe.train.micro_batch_tokens)

    def _sample(self, split: str, limit: int) -> list[Example]:
        examples = self._splits[split]
        return random.Random(self._seed(split)).sample(examples, min(limit, len(examples)))

    def _seed(self, *purpose: object) -> int:
        return derive_seed(self.recipe.seed, self._asked.site, *purpose)


def _count(examples: Sequence[Example]) -> SplitCount:
    return SplitCount(rows=len(examples), truncated=sum(e.truncated for e in examples))


def _means(values: dict[str, list[float]], rows: Sequence[int]) -> Scores:
    means = {name: fmean(column[row] for row in rows) for name, column in values.items()}
    return Scores(rows=len(rows), means=means)
