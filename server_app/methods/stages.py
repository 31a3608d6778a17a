"""The stages that the methods' scripts share."""

from collections.abc import Mapping

from fedloom.messages import Reply
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result
from strategies.base import Order
from strategies.early_stop import EarlyStop
from strategies.ldes import Ldes


def to_all(job: Job, action: str, adapter: Tensors) -> dict[str, Order]:
    return dict.fromkeys(job.sites, Order(action, adapter))


def score_before(job: Job, start: Tensors) -> None:
    to_follow = len(job.sites) * (job.recipe.method.rounds + 2)  # with closing check and scores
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


def train_to_best(job: Job, strategy: Ldes | EarlyStop) -> Result:
    """Rounds until the strategy stops by itself; its result comes from the best checks."""
    score_before(job, strategy.model)
    rounds = job.run_rounds("train", strategy)
    unchecked = {} if strategy.finished else to_all(job, "check", strategy.model)
    best = strategy.result(rounds, closing_check(job, rounds, unchecked))
    score_after(job, rounds, to_all(job, "score", best))
    return Result(rounds, strategy.finished, best, strategy.model)
