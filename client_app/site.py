"""A method's only way to the site's rows, for one request: fit, check, score and noisy sums.

Privacy lives here and in `LocalRows`, so that every method gets it in the same way.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch

from client_app.gate.account import Account
from client_app.gate.errors import SiteError
from client_app.gate.limits import require_steps
from client_app.gate.min_rows import lasting_steps, spread_batches
from client_app.gate.site_file import Allowed
from client_app.local.base import LocalData
from client_app.local.rows import LocalRows
from client_app.local.table import LocalTable
from client_app.privacy.dp_sgd import DpSgd
from client_app.privacy.gradient_check import require_sound
from client_app.privacy.units import or_none, rows_and_units
from client_app.training.data_parallel import ParallelWorkers
from client_app.training.loop import PLAIN, Fit, StepRule, draw_batches, for_rows, train
from client_app.training.memory import measure_capacity
from client_app.training.schedule import place_in_stage, rates_in
from fedloom.messages import Failure, Instructions, TableFacts
from fedloom.privacy.budget import TRAINING
from fedloom.recipe import Role, TrainSettings
from fedloom.recipe.seeds import derive_seed
from fedloom.storage.files import replacing_folder
from fedloom.tensors import Snapshot, Tensors
from fedloom.tensors.levels import stacked
from tasks.base import Example, Task
from tasks.classification.classifier import Classifier
from tasks.models.examples import label_counts
from tasks.models.hub import ModelFiles
from tasks.predictor import save_predictor


@dataclass(frozen=True)
class Answer:
    """What a method wants to say. The gate adds what the site measured."""

    state: Literal["done", "paused", "abstained"] = "done"
    upload: Tensors = field(default_factory=dict)
    best_round: int | None = None
    role: Role | None = None
    kept: bool | None = None
    models: int | None = None
    table: TableFacts | None = None


class Site:
    def __init__(
        self,
        local: LocalData,
        instructions: Instructions,
        state: Snapshot,
        account: Account,
        limits: Allowed | None = None,
    ) -> None:
        self.recipe = instructions.recipe
        self.name = instructions.site
        self.role = account.role
        self.state = state  # the method's to change; committed together with the reply
        self.measured: dict[str, Any] = {}  # fields of `Report`
        self.models = 1  # that a predictor is made of
        self.trained_on_too_few = False  # units, for any weights to leave without noise
        self._local = local
        self._asked = instructions
        self._account = account
        self._privacy = instructions.recipe.privacy
        self._frozen: Tensors = {}
        self._limits = limits
        self._whole = self  # the one that the gate knows
        self._min_rows = limits.min_rows if limits and not self._privacy else 1

    @cached_property
    def task(self) -> Task:
        """The model, which holds no rows."""
        if self.role == "weak":
            raise SiteError(Failure.WEAK_SITE)
        task = self._local.task(self._asked)
        self._require_room(measure_capacity(task, self._privacy is not None).holds_any_row)
        if self._privacy and self.recipe.plan(self.role).trains:
            require_sound(task)
        return task

    def model_files(self, name: str, key: str) -> ModelFiles:
        """Of one of the `models` in the method's plan, which the recipe names under `key`."""
        return self._local.model_files(name, key)

    @property
    def device(self) -> str:
        return self._local.placement().device

    def rows_for(self, reader: Task) -> LocalRows:
        local, asked = self._local, self._asked
        return LocalRows(reader, local, asked, self._account, self.measured, self._min_rows)

    @cached_property
    def table(self) -> LocalTable:
        """The training rows as columns, or all rows if no model is fitted to them."""
        return LocalTable(
            self._local.frame(self._asked), self._asked, self._account, self._min_rows
        )

    @property
    def shows_own_figures(self) -> bool:
        return not self._asked.masking or bool(self._limits and self._limits.share_scores)

    def build_on(self, levels: Sequence[Tensors], lasting: bool = True) -> None:
        """From here on, all weights that are fitted, measured or kept are added to `levels`."""
        self._frozen = stacked(levels, {}, lasting)
        self.models = len(levels) + 1

    @property
    def can_train(self) -> bool:
        """In a private job always, or the answer would tell of the rows."""
        if self._asked.test_only:
            return False
        return self._privacy is not None or self._rows.has_enough("train")

    def train_settings(self, stands_for: int = 1) -> TrainSettings:
        """For a round here. A private job's cannot follow from the rows, or they would tell."""
        train = self.recipe.train
        if self._privacy:
            return train.model_copy(update={"steps": train.steps * stands_for})
        return for_rows(train, self._rows.size(), stands_for, self._min_rows)

    def note_size(self) -> None:
        """For an upload that was not trained in this request."""
        self.measured["train_rows"] = self._rows.size()

    def label_counts(self) -> torch.Tensor:
        """Of the training rows. They are exact, so nothing in a private job may rest on them."""
        assert not self._privacy
        rows, _ = rows_and_units(self._local.examples(self._asked, self.task)["train"])
        return label_counts(rows, len(self.recipe.task.labels))

    def head_alone(self) -> "Site":
        """The same site, whose task is the last layer on the starting model's features."""
        assert isinstance(self.task, Classifier)
        site = Site(self._local, self._asked, self.state, self._account, self._limits)
        site.task = self.task.head_alone(derive_seed(self.recipe.seed, "start"))
        site.measured, site._whole = self.measured, self
        return site

    def fit(
        self,
        weights: Tensors,
        trainable: Collection[str],
        rule: StepRule = PLAIN,
        *,
        steps: int | None = None,
        moments: Tensors | None = None,
        settings: TrainSettings | None = None,
        as_round: int | None = None,
    ) -> Fit:
        """One round of training. Unless private, it follows from seed, site and round."""
        number = as_round or self._asked.round
        settings = settings or self.train_settings()
        steps = steps or settings.steps
        if self._limits:  # a request's options can scale the recipe's steps
            require_steps(self._limits, steps)
        workers = self._workers()  # before anything is charged
        fit = train(
            self.task,
            self._frozen | weights,
            self._dp_sgd(steps) if self._privacy else self._batches(number, steps, settings, rule),
            settings,
            trainable=trainable,
            seed=self._seed("dropout", self._asked.stage, number),
            rule=rule,
            moments=moments,
            workers=workers,
            rates=rates_in(settings, *place_in_stage(number, self._asked), steps),
        )
        if self.trained_on_too_few:
            self._whole.trained_on_too_few = True
            fit = replace(fit, loss=None, tokens=None, seconds=None)
        self.measured |= {"train_rows": self._rows.size(), "train_loss": fit.loss}
        costs = {"steps": fit.steps, "tokens": fit.tokens, "train_seconds": fit.seconds}
        for name, cost in costs.items():
            if cost is not None:  # a method may fit several models in a round
                self.measured[name] = self.measured.get(name, 0) + cost
        return fit

    def check(self, weights: Tensors, max_rows: int | None = None) -> float | None:
        """The validation loss. None at a site that has no say in when to stop."""
        return None if self._asked.test_only else self._rows.check(self._frozen | weights, max_rows)

    def gain_error(self, before: Tensors, after: Tensors) -> float:
        """How far the checks of these two could differ by the choice of validation rows alone."""
        return self._rows.gain_error(self._frozen | before, self._frozen | after)

    @property
    def check_noise(self) -> float:
        """The deviation of the privacy noise in the last check."""
        return self._rows.check_noise

    def score(self, weights: Tensors) -> None:
        self._rows.score(self._frozen | weights)

    def noisy_sum(
        self, name: str, values: Callable[[Sequence[Any]], Any], size: int, split: str = "train"
    ) -> torch.Tensor:
        """Releases the declared statistic `name`: the sum over units of `size` values each.

        `values` is given one unit's examples, and must depend on no other unit.
        """
        if not (statistic := self.recipe.plan(self.role).statistics.get(name)):
            raise SiteError(Failure.BAD_REQUEST, f"the method declares no statistic {name!r}")

        def vector(unit: Sequence[Any]) -> torch.Tensor:
            return torch.as_tensor(values(unit), dtype=torch.float64).reshape(size)

        def or_zeros(unit: Sequence[Any]) -> torch.Tensor:
            found = or_none(vector, unit)  # an error would tell of the unit, without noise
            return torch.zeros(size) if found is None else found

        each = partial(map, or_zeros if self._privacy else vector)
        return self._rows.noisy_sum(name, split, each, size, statistic.bound).float()

    def keep(self, weights: Tensors) -> None:
        """Saves the site's own predictor in its own folder."""
        place = self._local.folder.predictor(self._asked.job, self.recipe.task.result_name)
        with replacing_folder(place) as folder:
            recipe = self._local.at_home(self.recipe)
            save_predictor(self.task, recipe, self._frozen | weights, folder)

    @cached_property
    def _rows(self) -> LocalRows:
        return self.rows_for(self.task)

    def _workers(self) -> ParallelWorkers | None:
        if workers := self._local.workers(self.task):
            workers.start()
            if self._privacy and not workers.holds_any_row:
                workers.stop()  # so that the next request measures again
            self._require_room(workers.holds_any_row)
        return workers

    def _require_room(self, holds_any_row: bool) -> None:
        """Or running out of memory later would tell, without noise, that a long row is here."""
        if self._privacy and not holds_any_row:
            raise SiteError(
                Failure.MEMORY,
                "a private job needs room for a row of task.max_tokens. Lower that, or set "
                "four_bit or gradient_checkpointing",
            )

    def _dp_sgd(self, steps: int) -> DpSgd:
        assert self._privacy is not None
        return DpSgd(
            self._local.examples(self._asked, self.task)["train"],
            self._account.charge(TRAINING, steps),
            self._privacy.clip_norm,
            divisor=self._account.budget.batch_size,
            share_passes=self._rows.shares_passes,
        )

    def _batches(
        self, number: int, steps: int, settings: TrainSettings, rule: StepRule
    ) -> list[list[Example]]:
        rows, units = rows_and_units(self._local.examples(self._asked, self.task)["train"])
        first, size = (number - 1) * steps, settings.batch_size
        drawn = draw_batches(len(rows), size, first, steps, self._seed("order"))
        if self._min_rows > 1:
            pull = self.recipe.method.mu
            lasting = lasting_steps(1 if rule.shows_steps else steps, settings, pull)
            seed = self._seed("spread", first)
            if not spread_batches(drawn, units, self._min_rows, seed, lasting, rule.in_halves):
                self.trained_on_too_few = True
        return [[rows[row] for row in batch] for batch in drawn]

    def _seed(self, *purpose: object) -> int:
        return derive_seed(self.recipe.seed, self._asked.site, *purpose)
