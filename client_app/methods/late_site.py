"""A site that took no part in a FeMAM job picks its levels, by its own validation rows.

It all happens on the site's machine and sends nothing, so it needs no gate and costs no privacy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from client_app.training.loop import draw_batches, for_rows, measure_losses, train
from client_app.training.schedule import rates_in
from fedloom.methods.patience import Patience
from fedloom.methods.personalised import personal_rounds
from fedloom.recipe import SiteRecipe
from fedloom.recipe.seeds import derive_seed
from fedloom.tensors import Tensors
from fedloom.tensors.discount import scaled, try_calibrated
from fedloom.tensors.levels import blank_level, is_gain, stacked, with_prior
from fedloom.tensors.lora import trained_part
from tasks.base import Example, Task
from tasks.models.examples import label_counts


@dataclass(frozen=True)
class Choice:
    number: int  # of the best of the models that were offered
    loss: float
    kept: bool


class LateSite:
    def __init__(self, task: Task, recipe: SiteRecipe, validation: Sequence[Example]) -> None:
        self._task = task
        self._recipe = recipe
        self._validation = validation
        self._levels: list[Tensors] = []
        self._loss: float | None = None

    @property
    def predictor(self) -> Tensors:
        return stacked(self._levels[:-1], self._levels[-1])

    def offer(self, models: Sequence[Tensors]) -> Choice:
        """Keeps the best of a level's models, if that helps."""
        loss, number = min(
            (self._loss_of(stacked(self._levels, model)), n) for n, model in enumerate(models)
        )
        if kept := is_gain(self._loss, loss, self._recipe.method.min_gain):
            self._levels.append(models[number])
            self._loss = loss
        return Choice(number, loss, kept)

    def with_own_prior(self, model: Tensors, examples: Sequence[Any]) -> Tensors:
        counts = label_counts(examples, len(self._recipe.task.labels))
        return with_prior(model, self._task.last_layer(model), counts)

    def try_own_level(self, examples: Sequence[Example]) -> Choice:
        method, last_layer = self._recipe.method, self._task.last_layer(self._levels[0])
        if not method.discount:
            best, _ = self._train_on(self._levels, examples, method.rounds)
            return self.offer([best])
        below = scaled(self._levels, last_layer, 1 - method.discount)
        _, latest = self._train_on(below, examples, personal_rounds(method))
        trial = try_calibrated(self._levels, latest, method.discount, last_layer, self._loss_of)
        if kept := is_gain(trial.loss_without, trial.loss, method.min_gain):
            self._levels, self._loss = trial.levels, trial.loss
        return Choice(0, trial.loss, kept)

    def _train_on(
        self, below: Sequence[Tensors], examples: Sequence[Example], rounds: int
    ) -> tuple[Tensors, Tensors]:
        """The weights of its best check, which follows every round, and those of its last."""
        settings = for_rows(self._recipe.train, len(examples))
        best = level = blank_level(below[0], self._task.last_layer(below[0]))
        patience, moments = Patience.of(self._recipe), None
        seed, steps = derive_seed(self._recipe.seed, "late site"), settings.steps
        for number in range(rounds):
            drawn = draw_batches(len(examples), settings.batch_size, number * steps, steps, seed)
            fit = train(
                self._task,
                stacked(below, level),
                [[examples[row] for row in batch] for batch in drawn],
                settings,
                trainable=trained_part(level, self._recipe.lora.rule),
                seed=derive_seed(seed, number),
                moments=moments,
                rates=rates_in(settings, number + 1, rounds, steps),
            )
            level, moments = fit.weights, fit.moments
            patience = patience.after(self._loss_of(stacked(below, level)), number)
            best = level if patience.best_round == number else best
            if patience.exhausted:
                break
        return best, level

    def _loss_of(self, weights: Tensors) -> float:
        tokens = self._recipe.train.micro_batch_tokens
        return fmean(measure_losses(self._task, weights, self._validation, tokens))
