"""A site's rows as one reader encodes them, and every statistic that may be taken of them.

In a private job, whatever comes out of here is noised and charged, or is from a split that the
site declared public.
"""

import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import torch

from client_app.premises import Premises
from client_app.privacy.account import Account
from client_app.privacy.noisy_sums import BoundedMeans, noisy_sum, noisy_tally
from client_app.privacy.units import Unit, or_none, unit_losses
from client_app.training import measure_losses
from fedloom.messages import Instructions, Scores, SplitCount
from fedloom.privacy.budget import CHECK, SCORE, SIZE
from fedloom.seeds import derive_seed
from fedloom.site_folder import SPLITS
from fedloom.tensors import Tensors
from tasks.base import Example, Reader, is_coarse


class Holding:
    def __init__(
        self,
        reader: Reader,
        premises: Premises,
        asked: Instructions,
        account: Account,
        measured: dict[str, Any],
    ) -> None:
        self._reader = reader
        self._premises = premises
        self._asked = asked
        self._recipe = asked.recipe
        self._privacy = asked.recipe.privacy
        self._account = account
        self._measured = measured
        self._splits = premises.examples(asked, reader)

    @property
    def shares_passes(self) -> bool:
        """In bfloat16, units would affect each other's rounding too much for that to be usual."""
        if not self._privacy:
            return True
        terms = self._account.terms
        return bool(terms.share_passes) if is_coarse(self._reader) else terms.shares_passes

    def check(self, weights: Tensors, max_rows: int | None = None) -> float | None:
        """The validation loss, on the same rows at every check. None if the site has none."""
        loss = None
        if self._is_exact("validation"):
            if examples := self._sample("validation", max_rows or self._recipe.eval.max_rows):
                loss = fmean(self._losses(weights, examples))
        elif CHECK in self._account.budget.releases:
            loss = self._noisy_scores(CHECK, "validation", weights, metrics=[]).means["loss"]
        self._measured["validation_loss"] = loss
        return loss

    def score(self, weights: Tensors) -> None:
        """Measures the test scores, overall, by language and by subgroup, and counts the rows."""
        counts = {split: _count(self._rows(split)) for split in SPLITS if self._is_exact(split)}
        self._measured["splits"] = counts or None
        if not self._is_exact("test"):
            metrics = self._recipe.score_names
            self._measured["scores"] = self._noisy_scores(SCORE, "test", weights, metrics)
            return
        examples = self._sample("test", self._recipe.eval.test_rows)
        if not examples:
            return
        values = self._row_scores(weights, examples)
        by_language = defaultdict(list)
        for row, example in enumerate(examples):
            if example.language:
                by_language[self._premises.language_label(example.language)].append(row)
        pooled = self._reader.pooled_scores(examples)
        self._measured["scores"] = _means(values, range(len(examples)), **pooled)
        self._measured["languages"] = {
            language: _means(values, rows) for language, rows in sorted(by_language.items())
        }
        if column := self._recipe.eval.subgroup:
            self._measured["subgroups"] = self._subgroup_scores(weights, column)

    def size(self) -> int:
        """What the site weighs in an average."""
        if not self._privacy:
            return len(self._splits["train"])
        size = self._account.terms.declared_size or self._account.recall(SIZE)
        if size is None:
            count = self.noisy_sum(SIZE, "train", lambda units: torch.ones(len(units), 1), 1, 1.0)
            size = max(round(count.item()), 1)
            self._account.remember(size)
        return int(size)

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
        noise, units = self._noise(purpose), self._splits[split]
        one_each = (vector for _, vector in zip(units, vectors(units), strict=True))
        return noisy_sum(one_each, size, bound, noise)

    def noisy_tally(
        self, purpose: str, choose: Callable[[Sequence[Any]], torch.Tensor], size: int, picks: int
    ) -> torch.Tensor:
        """How often the training rows chose each of `size` cells, plus noise.

        `choose` gives `picks` cells for each row, or -1 for none, whatever the other rows are.
        """
        noise, units = self._noise(purpose), self._splits["train"]
        choices = choose(self._rows("train"))
        return noisy_tally(choices, [len(unit) for unit in units], size, picks, noise)

    def _row_scores(self, weights: Tensors, examples: Sequence[Example]) -> dict[str, list[float]]:
        return {"loss": self._losses(weights, examples)} | self._reader.extra_scores(examples)

    def _subgroup_scores(self, weights: Tensors, column: str) -> dict[str, Scores]:
        """Each gets a sample of its own, so that a rare one is not judged by a handful of rows."""
        scores = {}
        for name, units in self._premises.subgroups(self._asked, self._reader, column).items():
            if rows := [example for unit in units for example in unit]:
                examples = self._sample("test", self._recipe.eval.test_rows, among=rows)
                scores[name] = _means(self._row_scores(weights, examples), range(len(examples)))
        return scores

    def _noise(self, purpose: str) -> float:
        return self._account.charge(purpose).noise_multiplier if self._privacy else 0.0

    def _noisy_scores(
        self, purpose: str, split: str, weights: Tensors, metrics: Sequence[str]
    ) -> Scores:
        """Over every unit of the split: under a limit, one unit could displace another."""
        assert self._privacy is not None
        reader, names = self._reader, ["loss", *metrics]
        means = BoundedMeans([self._privacy.max_loss] + [1.0] * len(metrics))
        reader.load(weights, training=False)
        if metrics:
            reader.extra_scores(reader.dummy_examples())  # fails alike for any rows
        tokens = self._recipe.train.micro_batch_tokens if self.shares_passes else 1

        def vectors(units: Sequence[Unit]) -> Iterable[torch.Tensor]:
            for unit, loss in zip(units, unit_losses(reader, units, tokens), strict=True):
                extra = or_none(reader.extra_scores, unit) if metrics else None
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
        tokens = self._recipe.train.micro_batch_tokens
        return measure_losses(self._reader, weights, examples, tokens)

    def _sample(self, split: str, limit: int, among: list[Example] | None = None) -> list[Example]:
        examples = among or self._rows(split)
        seed = derive_seed(self._recipe.seed, self._asked.site, split)
        return random.Random(seed).sample(examples, min(limit, len(examples)))


def _count(examples: Sequence[Example]) -> SplitCount:
    return SplitCount(rows=len(examples), truncated=sum(e.truncated for e in examples))


def _means(values: dict[str, list[float]], rows: Sequence[int], **others: float) -> Scores:
    means = {name: fmean(column[row] for row in rows) for name, column in values.items()}
    if len(rows) < 2:
        return Scores(rows=len(rows), means=means | others)
    errors = {
        name: math.dist([column[row] for row in rows], [means[name]] * len(rows))
        / math.sqrt(len(rows) * (len(rows) - 1))
        for name, column in values.items()
    }
    return Scores(rows=len(rows), means=means | others, errors=errors)
