"""A table task for each kind of outcome: a number, a class, or the time to an event."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedloom.recipe import TaskSettings
from fedloom.recipe.table import family_of
from fedloom.scores.tables import C_INDEX, MAE, UNEXPLAINED
from tasks.base import Row, targets_of
from tasks.classification.classifier import Classifier
from tasks.tables.concordance import concordant_pairs
from tasks.tables.design import INTERVALS, exposures, interval_of, scale_of, standardised
from tasks.tables.frame import Frame
from tasks.tables.task import TableTask

USUAL_LOG_HAZARD = -2.5  # in an interval: what an output of zero stands for
_MOST_LOG = 30.0  # keeps a rate finite in float32


def table_task(settings: TaskSettings) -> type[TableTask]:
    return {"number": Numbers, "classes": Classes, "survival": Survival}[family_of(settings)]


class Classes(TableTask, Classifier):
    @property
    def width(self) -> int:
        return len(self.labels)

    def build(self, classes: int) -> nn.Module:
        return self.build_model()

    def targets_in(self, frame: Frame) -> list[Any]:
        found: list[int] = frame[self.recipe.task.outcome[0]].astype(int).tolist()
        return found


class Numbers(TableTask):
    """A target is standardised. The output is too, or for `poisson` is the log of the count."""

    width = 1

    def targets_in(self, frame: Frame) -> list[Any]:
        found: list[float] = standardised(frame, self.recipe.task, self._name).tolist()
        return found

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        if self.recipe.task.model != "poisson":
            return (outputs[:, 0] - targets).square()
        counts, logs = self._as_stated(targets).clamp(min=0), outputs[:, 0].clamp(max=_MOST_LOG)
        return (
            logs.exp() - counts * logs + torch.xlogy(counts, counts) - counts
        )  # half the deviance

    def prediction(self, output: Tensor) -> Any:
        return self._expected(output[None]).item()

    def predictions(self, examples: Sequence[Any]) -> list[tuple[Any, Any]]:
        return list(zip(*(one.tolist() for one in self._pairs(examples)), strict=True))

    def extra_scores(self, examples: Sequence[Any]) -> dict[str, list[Any]]:
        expected, actual = self._pairs(examples)
        errors, deviation = expected - actual, scale_of(self.recipe.task, self._name)[1]
        squares = torch.stack([errors / deviation, targets_of(examples)], dim=1).square()
        return {UNEXPLAINED.name: squares.tolist(), MAE.name: errors.abs().tolist()}

    @property
    def _name(self) -> str:
        return self.recipe.task.outcome[0]

    def _pairs(self, examples: Sequence[Any]) -> tuple[Tensor, Tensor]:
        actual = self._as_stated(targets_of(examples).double())
        return self._expected(self.fixed_outputs(examples)), actual

    def _expected(self, outputs: Tensor) -> Tensor:
        own = outputs[:, 0].double()
        is_count = self.recipe.task.model == "poisson"
        return own.clamp(max=_MOST_LOG).exp() if is_count else self._as_stated(own)

    def _as_stated(self, values: Tensor) -> Tensor:
        mean, deviation = scale_of(self.recipe.task, self._name)
        return values * deviation + mean


class Survival(TableTask):
    """The first output raises the log hazard at all times, and each other one in its interval.

    The loss is then a piecewise exponential one. Unlike Cox's it has a term for each patient
    alone, which batches and DP-SGD need.
    """

    width = 1 + INTERVALS
    answers = ("prediction", "probabilities")

    def targets_in(self, frame: Frame) -> list[Any]:
        time, event = self.recipe.task.outcome
        return list(zip(frame[time].tolist(), frame[event].tolist(), strict=True))

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        times, events = targets.cpu().double().numpy().T
        parts = exposures(times / interval_of(self.recipe.task), events)
        at_risk, happened = (torch.from_numpy(part).to(outputs) for part in parts)
        logs = _log_hazards(outputs)
        return (at_risk * logs.exp() - happened * logs).sum(dim=1)

    def prediction(self, output: Tensor) -> Any:
        return _risks(output[None]).item()

    def extra_scores(self, examples: Sequence[Any]) -> dict[str, list[Any]]:
        times, events = np.array([example.target for example in examples]).T
        risks = _risks(self.fixed_outputs(examples)).numpy()
        right, pairs = concordant_pairs(times, events > 0, risks)
        # Each row is in many pairs, so its distance from the whole counts twice in the variance.
        expected = pairs * right.sum() / max(pairs.sum(), 1)
        return {C_INDEX.name: np.column_stack([2 * right - expected, pairs]).tolist()}

    def predict(self, rows: Sequence[Row], max_new_tokens: int) -> list[dict[str, Any]]:
        hazards = _log_hazards(self.outputs_for(rows).double()).exp().cumsum(dim=1)
        names = [f"event by {interval_of(self.recipe.task) * (n + 1):g}" for n in range(INTERVALS)]
        chances = (1 - (-hazards).exp()).round(decimals=4).tolist()
        return [
            {"prediction": risk, "probabilities": dict(zip(names, own, strict=True))}
            for risk, own in zip(hazards[:, -1].tolist(), chances, strict=True)
        ]


def _log_hazards(outputs: Tensor) -> Tensor:
    return (outputs[:, :1] + outputs[:, 1:] + USUAL_LOG_HAZARD).clamp(max=_MOST_LOG)


def _risks(outputs: Tensor) -> Tensor:
    """The hazard, added up over all intervals."""
    return _log_hazards(outputs.double()).exp().sum(dim=1)
