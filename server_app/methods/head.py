"""The head stage at the coordinator. Any method then starts from its result."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import cast

import torch

from fedloom.errors import JobError
from fedloom.messages import Reply
from fedloom.methods.head import FEATURES, GIVEN, HEAD, HEAD_PATIENCE, UNCHECKED_ROUNDS
from fedloom.methods.patience import Patience
from fedloom.recipe.seeds import derive_seed
from fedloom.storage.site_folder import POOL
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import stages
from strategies.base import Order, RoundResult
from strategies.early_stop import EarlyStop
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger
from tasks.classification.classifier import Classifier
from tasks.classification.head import head_of, standardised, with_head, zero_head

_TITLE = "Fitting the head"


class _HeadRounds(LoraFedAvg):
    def __init__(self, start: Tensors, checks: bool) -> None:
        super().__init__(Merger(weighting="size"), start)
        self.checks = checks

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        check = self.checks and round_number > 1
        orders = self.training_orders(dict.fromkeys(sites, self.model), check)
        return {site: replace(order, action="head-train") for site, order in orders.items()}


class _UntilBest(EarlyStop):
    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        result = super().apply(round_number, replies)
        self.finished |= not self.has_checks and round_number >= UNCHECKED_ROUNDS
        return result

    @property
    def head(self) -> Tensors:
        """No check follows the last round, so that counts as a gain if the one before it was."""
        return self.result(0, {}) if self._patience.bad_checks else self.model


def with_fitted_head(job: Job, start: Tensors) -> Tensors:
    recipe, method = job.recipe, job.recipe.method.traits
    if (
        method.only_scores
        or not recipe.train.standardise
        or "head" not in recipe.task.traits.offers
    ):
        return start
    stages.score_before(job, start)  # the method's own request for that then finds it done
    if method.role in ("alone", "pooled"):
        sites, stands_for = ([POOL], job.per_round) if method.pools_rows else (job.sites, 1)
        given = {GIVEN: True} if recipe.task.start_from else {}
        order = Order("head-alone", start, {"stands_for": stands_for, **given})
        job.ask(HEAD, _TITLE, dict.fromkeys(sites, order), keep_state=True)
        return start

    head = cast(Classifier, job.task).head_alone(derive_seed(recipe.seed, "start"))
    last = job.task.last_layer(start)
    first = head_of(start, last) if recipe.task.start_from else zero_head(head)
    return with_head(start, last, fitted_head(job, head, first))


def fitted_head(job: Job, head: Classifier, start: Tensors) -> Tensors:
    """`start` is a linear layer on the features as they are. The result is standardised."""
    recipe, width = job.recipe, start["weight"].shape[1]
    size = width + 2 if recipe.privacy else 2 * width + 1
    order = Order("head-features", expected={FEATURES: ((size,), torch.float32)})
    replies = job.ask(FEATURES, "Reading the rows", dict.fromkeys(job.sites, order))
    if not (sums := [one.tensors[FEATURES].double() for one in replies.values() if one.tensors]):
        raise JobError("No site has enough rows to train, so there is no result.")
    start = standardised(head, recipe, start, torch.stack(sums).sum(dim=0), len(sums))
    if recipe.task.start_from and recipe.task.uses_lora:  # its head reads the adapted features
        return start
    rounds = _HeadRounds(start, checks=not recipe.privacy)
    if recipe.privacy:  # noise keeps the head cautious, and would drown its checks
        job.run_opening(HEAD, _TITLE, rounds, recipe.train.head_rounds)
        return rounds.model
    watched = _UntilBest(rounds, Patience(HEAD_PATIENCE))
    job.run_opening(HEAD, _TITLE, watched, recipe.train.head_rounds)
    return watched.head
