"""A method's only way to the site's rows: fit, check, score and noisy sum, for one request.

Privacy lives here, so that every method gets it in the same way: in a private job, whatever comes
out of these operations is noised and charged, or is from a split that the site declared public.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal

import torch

from client_app.premises import Premises
from client_app.privacy.account import Account
from client_app.privacy.dp_sgd import DpSgd
from client_app.privacy.gradient_check import require_sound
from client_app.privacy.noisy_sums import BoundedMeans, noisy_sum
from client_app.privacy.units import Unit, or_none, unit_losses
from client_app.training import Fit, Penalty, draw_batches, measure_losses, train
from fedloom.files import replacing_folder
from fedloom.messages import Instructions, Scores, SplitCount
from fedloom.privacy.budget import CHECK, SCORE, SIZE, TRAINING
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
    def __init__(
        self, premises: Premises, instructions: Instructions, state: Snapshot, account: Account
    ) -> None:
        self.recipe = instructions.recipe
        self.state = state  # the method's to change; committed together with the reply
        self.measured: dict[str, Any] = {}  # fields of `Report`
        self._premises = premises
        self._asked = instructions
        self._account = account
        self._privacy = instructions.recipe.privacy
        self._task = premises.task(instructions)
        if self._privacy:
            require_sound(self._task)
        self._splits = premises.examples(instructions, self._task)

    @property
    def can_train(self) -> bool:
        """In a private job always, or the answer would tell of the rows."""
        return self._privacy is not None or bool(self._splits["train"])

    def fit(
        self,
        weights: Tensors,
        trainable: Collection[str],
        *,
        steps: int | None = None,
        penalty: Penalty | None = None,
        moments: Tensors | None = None,
    ) -> Fit:
        """One round of training. Unless private, it follows from seed, site and round."""
        fit = train(
            self._task,
            weights,
            self._batches(steps or self.recipe.train.steps),
            self.recipe.train,
            trainable=trainable,
            seed=self._seed("dropout", self._asked.stage, self._asked.round),
            penalty=penalty,
            moments=moments,
        )
        self.measured |= {
            "train_rows": self._size(),
            "steps": fit.steps,
            "tokens": fit.tokens,
            "train_seconds": fit.seconds,
            "train_loss": fit.loss,
        }
        return fit

    def check(self, weights: Tensors, max_rows: int | None = None) -> float | None:
        """The validation loss, on the same rows at every check. None if the site has none."""
        loss = None
        if self._is_exact("validation"):
            if examples := self._sample("validation", max_rows or self.recipe.eval.max_rows):
                loss = fmean(self._losses(weights, examples))
        elif CHECK in self._account.budget.releases:
            loss = self._noisy_scores(CHECK, "validation", weights, metrics=[]).means["loss"]
        self.measured["validation_loss"] = loss
        return loss

    def score(self, weights: Tensors) -> None:
        """Measures the test scores, overall and by language, and counts the rows."""
        counts = {split: _count(self._rows(split)) for split in SPLITS if self._is_exact(split)}
        self.measured["splits"] = counts or None
        if not self._is_exact("test"):
            metrics = self.recipe.eval.metrics
            self.measured["scores"] = self._noisy_scores(SCORE, "test", weights, metrics)
            return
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

    def noisy_sum(
        self,
        purpose: str,
        split: str,
        vectors: Callable[[Sequence[Unit]], Iterable[torch.Tensor]],
        size: int,
        bound: float,
    ) -> torch.Tensor:
        """The sum over a split's units of one vector each, clipped to norm `bound`, plus noise.

        `vectors` gives them in order, and none may depend on another unit. `purpose` names the
        entry in the job's budget that sets the noise; a job without privacy adds none.
        """
        noise = self._account.charge(purpose).noise_multiplier if self._privacy else 0.0
        units = self._splits[split]
        one_each = (vector for _, vector in zip(units, vectors(units), strict=True))
        return noisy_sum(one_each, size, bound, noise)

    def keep(self, weights: Tensors) -> None:
        """Saves the site's own predictor in its own folder."""
        with replacing_folder(self._premises.folder.adapter(self._asked.job)) as folder:
            self._task.export(weights, folder)

    def _batches(self, steps: int) -> list[list[Example]] | DpSgd:
        if self._privacy:
            account = self._account
            return DpSgd(
                self._splits["train"],
                account.charge(TRAINING, steps),
                self._privacy.clip_norm,
                divisor=account.budget.batch_size,
                share_passes=account.terms.shares_passes,
            )
        examples, size = self._rows("train"), self.recipe.train.batch_size
        first = (self._asked.round - 1) * steps
        drawn = draw_batches(len(examples), size, first, steps, self._seed("order"))
        return [[examples[row] for row in batch] for batch in drawn]

    def _size(self) -> int:
        """What the site weighs in an average."""
        if not self._privacy:
            return len(self._splits["train"])
        size = self._account.terms.declared_size or self._account.recall(SIZE)
        if size is None:
            count = self.noisy_sum(SIZE, "train", lambda units: torch.ones(len(units), 1), 1, 1.0)
            size = max(round(count.item()), 1)
            self._account.remember(size)
        return int(size)

    def _noisy_scores(
        self, purpose: str, split: str, weights: Tensors, metrics: Sequence[str]
    ) -> Scores:
        """Over every unit of the split: under a limit, one unit could displace another."""
        assert self._privacy is not None
        names = ["loss", *metrics]
        means = BoundedMeans([self._privacy.max_loss] + [1.0] * len(metrics))
        self._task.load(weights, training=False)
        if metrics:
            self._task.extra_scores(self._task.dummy_examples())  # fails alike for any rows
        tokens = self.recipe.train.micro_batch_tokens if self._account.terms.shares_passes else 1

        def vectors(units: Sequence[Unit]) -> Iterable[torch.Tensor]:
            losses = unit_losses(self._task, units, tokens)
            for unit, loss in zip(units, losses, strict=True):
                extra = or_none(self._task.extra_scores, unit) if metrics else None
                found = [extra[name] if extra else [torch.nan] * len(unit) for name in metrics]
                columns = [loss, *map(torch.tensor, found)]
                yield means.vector(torch.stack(columns, dim=1))

        total = self.noisy_sum(purpose, split, vectors, means.size, means.bound)
        count, values = means.read(total)
        deviations = means.deviations(
            total, self._account.budget.releases[purpose].noise_multiplier
        )
        return Scores(
            rows=count,
            means=dict(zip(names, values, strict=True)),
            deviations=dict(zip(names, deviations, strict=True)),
        )

    def _is_exact(self, split: str) -> bool:
        return not self._privacy or split in self._account.terms.public_splits

    def _rows(self, split: str) -> list[Example]:
        return [example for unit in self._splits[split] for example in unit]

    def _losses(self, weights: Tensors, examples: Sequence[Example]) -> list[float]:
        return measure_losses(self._task, weights, examples, self.recipe.train.micro_batch_tokens)

    def _sample(self, split: str, limit: int) -> list[Example]:
        examples = self._rows(split)
        return random.Random(self._seed(split)).sample(examples, min(limit, len(examples)))

    def _seed(self, *purpose: object) -> int:
        return derive_seed(self.recipe.seed, self._asked.site, *purpose)


def _count(examples: Sequence[Example]) -> SplitCount:
    return SplitCount(rows=len(examples), truncated=sum(e.truncated for e in examples))


def _means(values: dict[str, list[float]], rows: Sequence[int]) -> Scores:
    means = {name: fmean(column[row] for row in rows) for name, column in values.items()}
    return Scores(rows=len(rows), means=means)
