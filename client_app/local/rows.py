"""A site's rows as one reader encodes them, and every statistic that may be taken of them.

In a private job, whatever comes out of here is noised and charged, or is from a split that the
site declared public. In any other, it rests on at least `min_rows` units.
"""

import math
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from statistics import fmean
from typing import Any

import torch

from client_app.gate.account import Account
from client_app.gate.errors import SiteError
from client_app.gate.min_rows import named_if_large, rare_cells, spread, units_by
from client_app.local.base import UNUSED, LocalData
from client_app.local.exact_scores import exact_scores, part_scores, standard_error
from client_app.privacy.noisy_sums import (
    BoundedScores,
    clipped_cells,
    clipped_sum,
    commonest_label,
    tally,
)
from client_app.privacy.randomness import with_noise
from client_app.privacy.units import Unit, or_none, rows_and_units, unit_losses
from client_app.training.loop import measure_losses
from fedloom.messages import Failure, Instructions, Scores, SplitCount
from fedloom.privacy.budget import CHECK, SCORE, SIZE
from fedloom.recipe.seeds import derive_seed
from fedloom.scores import COMMONEST, LOSS, Score
from fedloom.scores.clinical import COUNTS
from fedloom.scores.job import guess_of, require_positive, row_values, scores_of
from fedloom.scores.tables import NEVER_NOISED
from fedloom.storage.site_folder import SPLITS
from fedloom.tensors import Tensors
from tasks.base import Example, Task


class LocalRows:
    def __init__(
        self,
        reader: Task,
        local: LocalData,
        asked: Instructions,
        account: Account,
        measured: dict[str, Any],
        min_rows: int,
    ) -> None:
        self._reader = reader
        self._local = local
        self._asked = asked
        self._recipe = asked.recipe
        self._privacy = asked.recipe.privacy
        self._scores = scores_of(asked.recipe)
        self._account = account
        self._measured = measured
        self._min_rows = min_rows
        self.check_noise = 0.0
        self._splits = local.examples(asked, reader)

    @property
    def shares_passes(self) -> bool:
        """In bfloat16, units would affect each other's rounding too much for that to be usual."""
        if not self._privacy:
            return True
        terms = self._account.terms
        return bool(terms.share_passes) if self._reader.is_coarse() else terms.shares_passes

    def has_enough(self, split: str) -> bool:
        return len(set(rows_and_units(self._splits[split])[1])) >= self._min_rows

    def check(self, weights: Tensors, max_rows: int | None = None) -> float | None:
        """The validation loss, on the same rows at every check. None if the site has too few."""
        name, loss = self._recipe.eval.keep_best, None
        others = [self._scores[name]] if name and name != LOSS.name else []
        if self._is_exact("validation"):
            examples, units = self._sample("validation", max_rows or self._recipe.eval.max_rows)
            if examples:
                loss = fmean(self._losses(weights, examples))
                values = row_values(self._reader, others, examples) if others else {}
                means = exact_scores(self._scores, values, units).means | {LOSS.name: loss}
        elif CHECK in self._account.budget.releases:
            found = self._noisy_scores(CHECK, "validation", weights, others)
            means, loss = found.means, found.means[LOSS.name]
            self.check_noise = (found.deviations or {}).get(name or LOSS.name, 0.0)
        self._measured["validation_loss"] = loss
        if name:
            self._measured["validation_score"] = None if loss is None else means.get(name)
        return loss

    def gain_error(self, before: Tensors, after: Tensors) -> float:
        """The standard error of the fall in validation loss, row by row. Zero if it is noised."""
        examples, units = self._sample("validation", self._recipe.eval.max_rows)
        if not self._is_exact("validation") or len(set(units)) < 2:
            return 0.0
        pairs = zip(self._losses(before, examples), self._losses(after, examples), strict=True)
        return standard_error([first - second for first, second in pairs], units)

    def score(self, weights: Tensors) -> None:
        """Measures the test scores, overall, by language and by subgroup, and counts the rows."""
        counted = [s for s in SPLITS if self._min_rows == 1 or self.has_enough(s)]
        counts = {split: _count(self._splits[split]) for split in counted if self._is_exact(split)}
        self._measured["splits"] = counts or None
        label = self._commonest()
        if not self._is_exact("test"):
            others = [s for s in self._scores.listed if s not in (self._scores.loss, *NEVER_NOISED)]
            self._measured["scores"] = self._noisy_scores(SCORE, "test", weights, others, label)
            return
        self._measured |= self._exact_scores(weights, label)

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
        if self._min_rows > 1 and not self.has_enough(split):
            raise SiteError(Failure.TOO_FEW_ROWS, f"a sum over the {split} split")
        noised, units = self._mechanism(purpose, bound), self._splits[split]
        one_each = (vector for _, vector in zip(units, vectors(units), strict=True))
        return noised(clipped_sum(one_each, size, bound))

    def noisy_tally(
        self,
        purpose: str,
        choose: Callable[[Sequence[Any]], torch.Tensor],
        size: int,
        picks: int,
        kind: Callable[[Any], Hashable] = lambda row: None,
    ) -> torch.Tensor:
        """How often the training rows chose each of `size` cells, plus noise.

        `choose` gives `picks` cells for each row, or -1 for none, whatever the other rows are.
        If cells belong to one `kind` of row each, a kind with too few units chooses none.
        """
        noised, units = self._mechanism(purpose, math.sqrt(picks)), self._splits["train"]
        rows, keys = rows_and_units(units)
        choices = choose(rows)
        if self._min_rows > 1:
            kinds = named_if_large([repr(kind(row)) for row in rows], keys, self._min_rows)
            choices[[place for place, name in enumerate(kinds) if not name]] = -1
        return noised(tally(choices[:, :picks], [len(unit) for unit in units], size))

    def noisy_cells(
        self, purpose: str, cells: Callable[[Any], dict[int, float]], size: int
    ) -> torch.Tensor:
        """The training rows' sum, plus noise. `cells` says what one row adds, and to which."""
        noised, units = self._mechanism(purpose, 1.0), self._splits["train"]
        added = [list(map(cells, unit)) for unit in units]
        total = noised(clipped_cells(added, size))
        if self._min_rows > 1:
            by_row = [row for unit in added for row in unit]
            total[rare_cells(by_row, rows_and_units(units)[1], self._min_rows)] = 0
        return total

    def _row_scores(self, weights: Tensors, examples: Sequence[Example]) -> dict[str, Any]:
        losses = {LOSS.name: self._losses(weights, examples)}
        return losses | row_values(self._reader, self._scores.listed, examples)

    def _exact_scores(self, weights: Tensors, commonest: int | None) -> dict[str, Any]:
        column, limit = self._recipe.eval.subgroup, self._recipe.eval.most_test_rows
        subgroups = self._local.subgroups(self._asked, self._reader, column) if column else {}
        # Under a floor all parts are cut from one sample, or two samples could differ by one row.
        cut = subgroups if self._min_rows > 1 else {}
        examples, units = self._sample("test", limit, [u for part in cut.values() for u in part])
        if not examples:
            return {}
        values = self._row_scores(weights, examples)
        with_hits = values | _hits(examples, commonest)
        pooled = self._reader.pooled_scores(examples)
        name_of = self._local.policy.language_name
        tags = [name_of(e.language) if e.language else "" for e in examples]
        tags = named_if_large(tags, units, self._min_rows)
        found: dict[str, Any] = {
            "scores": exact_scores(self._scores, with_hits, units, self._min_rows, **pooled)
        }
        if self._min_rows > 1:  # a part's bins and the whole's could differ by a single row
            values.pop(COUNTS, None)
            with_hits.pop(COUNTS, None)
        if cut:
            own = {id(row): name for name, part in cut.items() for unit in part for row in unit}
            names = named_if_large([own[id(row)] for row in examples], units, self._min_rows)
            found["subgroups"] = part_scores(self._scores, with_hits, units, names)
            cells = units_by([repr(pair) for pair in zip(tags, names, strict=True)], units)
            if min(map(len, cells.values())) < self._min_rows:  # a language less a subgroup
                tags = [""] * len(tags)
        elif column:
            found["subgroups"] = {
                name: self._own_sample_scores(weights, part, commonest)
                for name, part in subgroups.items()
                if part
            }
        return found | {"languages": part_scores(self._scores, values, units, tags)}

    def _own_sample_scores(
        self, weights: Tensors, part: Sequence[Unit], commonest: int | None
    ) -> Scores:
        """So that a rare subgroup is not judged by a handful of rows."""
        examples, units = self._sample("test", self._recipe.eval.most_test_rows, part)
        values = self._row_scores(weights, examples) | _hits(examples, commonest)
        return exact_scores(self._scores, values, units)

    def _commonest(self) -> int | None:
        """The label that a classifier is compared with always giving. It is scored once a job."""
        is_first = self._asked.stage == "before" or self._recipe.method.traits.only_scores
        if not is_first or not guess_of(self._scores, self._recipe):
            return None
        labels, train = (
            len(self._recipe.task.label_set),
            self._splits.get(UNUSED, self._splits["train"]),
        )
        if not self._is_exact("test"):
            if sum(self._account.terms.shares_for(self._recipe)) >= 1:  # no training rows can tell
                return None
            # A unit is in one split only, so the charge for the test scores covers this tally too.
            noise = self._account.budget.releases[SCORE].noise_multiplier
            return commonest_label(train, labels, noise)
        may_tell = not self._privacy and self.has_enough("train")
        return commonest_label(train if may_tell else self._splits["test"], labels, 0.0)

    def _mechanism(self, purpose: str, bound: float) -> Callable[[torch.Tensor], torch.Tensor]:
        """Adds noise to every cell of a sum, so their number must not depend on the rows."""
        if self._account.shares_noise(purpose):
            return partial(self._account.stand_in, purpose, bound)
        noise = self._account.charge(purpose).noise_multiplier if self._privacy else 0.0
        return partial(with_noise, deviation=noise * bound)

    def _noisy_scores(
        self,
        purpose: str,
        split: str,
        weights: Tensors,
        others: Sequence[Score],
        commonest: int | None = None,
    ) -> Scores:
        """Over every unit of the split: under a limit, one unit could displace another."""
        reader = self._reader
        bounded = BoundedScores(
            [self._scores.loss, *others, *[COMMONEST] * (commonest is not None)]
        )
        reader.load(weights, training=False)
        if others:
            tried = row_values(reader, others, reader.dummy_examples())  # fails alike for any rows
            require_positive(others, tried)
        tokens = self._recipe.train.micro_batch_tokens if self.shares_passes else 1

        def vectors(units: Sequence[Unit]) -> Iterable[torch.Tensor]:
            for unit, loss in zip(units, unit_losses(reader, units, tokens), strict=True):
                values = row_values(reader, others, unit, or_none) if others else {}
                yield bounded.vector(values | _hits(unit, commonest) | {LOSS.name: loss}, len(unit))

        total = self.noisy_sum(purpose, split, vectors, bounded.size, bounded.bound)
        return bounded.scores(total, self._account.budget.releases[purpose].noise_multiplier)

    def _is_exact(self, split: str) -> bool:
        return not self._privacy or split in self._account.terms.public_splits

    def _losses(self, weights: Tensors, examples: Sequence[Example]) -> list[float]:
        tokens = self._recipe.train.micro_batch_tokens
        return measure_losses(self._reader, weights, examples, tokens)

    def _sample(
        self, split: str, limit: int, among: Sequence[Unit] | None = None
    ) -> tuple[list[Example], list[Hashable]]:
        """Rows and their units. Empty if they would be too few."""
        examples, units = rows_and_units(among or self._splits[split])
        seed = derive_seed(self._recipe.seed, self._asked.site, split)
        rows = random.Random(seed).sample(range(len(examples)), min(limit, len(examples)))
        rows = spread(rows, units, self._min_rows, seed)
        if len({units[row] for row in rows}) < self._min_rows:
            return [], []
        return [examples[row] for row in rows], [units[row] for row in rows]


def _count(units: Sequence[Unit]) -> SplitCount:
    is_cut = [example.truncated for unit in units for example in unit]
    return SplitCount(rows=len(is_cut), truncated=sum(is_cut))


def _hits(examples: Sequence[Any], label: int | None) -> dict[str, list[float]]:
    return {} if label is None else {COMMONEST.name: [float(e.label == label) for e in examples]}
