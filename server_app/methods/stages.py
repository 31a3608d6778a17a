"""The stages that the methods' scripts share."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from fedloom.messages import Reply
from fedloom.tensors import Tensors
from fedloom.tensors.levels import blank_level
from server_app.job import Job
from server_app.methods import Result
from strategies.alone import Alone
from strategies.base import Order
from strategies.clustered import Clustered, Grouping
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger

Variant = TypeVar("Variant", bound=LoraFedAvg)


def to_all(job: Job, action: str, adapter: Tensors) -> dict[str, Order]:
    return dict.fromkeys(job.sites, Order(action, adapter))


def score_before(job: Job, start: Tensors) -> None:
    to_follow = job.per_round * job.recipe.method.rounds + 2 * len(job.sites)  # and check, scores
    job.expect(len(job.sites) + to_follow)
    job.ask("before", "Scoring the starting model", to_all(job, "score", start))
    job.expect(to_follow)


def closing_check(job: Job, rounds: int, orders: Mapping[str, Order]) -> dict[str, Reply]:
    """The last round's check, which has no next training request to ride with."""
    job.expect(len(orders) + len(job.sites))
    if not orders:
        return {}
    return job.ask("check", "Checking the last round", orders, round_number=rounds)


def score_after(job: Job, rounds: int, orders: Mapping[str, Order]) -> dict[str, Reply]:
    job.expect(len(orders))
    return job.ask("after", "Scoring the result", orders, round_number=rounds)


def fedavg(job: Job, start: Tensors) -> LoraFedAvg:
    return variant(LoraFedAvg, job, start)


def variant(kind: type[Variant], job: Job, start: Tensors, **own: Any) -> Variant:
    """A subclass of FedAvg as the recipe sets it up, with its `own` arguments."""
    return kind(Merger.from_recipe(job.recipe), start, job.recipe.method.check_every, **own)


def cluster_level(job: Job, model: Tensors) -> Clustered:
    """A level that starts from the features of `model`, and groups sites by its last layer."""
    recipe, last = job.recipe, job.task.last_layer(model)
    grouping = Grouping(last, by_direction=True, clusters=recipe.method.clusters, seed=recipe.seed)
    return variant(Clustered, job, blank_level(model, last), grouping=grouping)


def train_alone(job: Job, stage: str, strategy: Alone) -> Result:
    job.expect(len(job.sites) * (job.recipe.method.rounds - job.rounds_used + 2))
    rounds = job.run_rounds(stage, strategy)
    checks = closing_check(job, rounds, strategy.closing_checks(job.sites))
    scored = score_after(job, rounds, strategy.keep_best(job.sites, rounds, checks))
    return Result(rounds, strategy.finished, kept_at_sites=list(scored))


def end_together(job: Job, rounds: int, model: Tensors) -> Result:
    closing_check(job, rounds, to_all(job, "check", model))
    score_after(job, rounds, to_all(job, "score", model))
    return Result(rounds, shared=model)


def end_apart(
    job: Job,
    rounds: int,
    model_for: Callable[[str], Tensors],
    cluster_of: Callable[[str], int] | None = None,
) -> Result:
    """Each site makes a predictor of its own from what it is sent, and keeps it."""
    closing_check(job, rounds, {site: Order("check", model_for(site)) for site in job.sites})
    orders = {}
    for site in job.sites:
        facts = {"cluster": cluster_of(site)} if cluster_of else {}
        orders[site] = Order("score", model_for(site), {"keep": True}, facts=facts)
    return Result(rounds, kept_at_sites=list(score_after(job, rounds, orders)))
