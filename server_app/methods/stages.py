"""The stages that the methods' scripts share."""

from collections.abc import Mapping

from fedloom.messages import Reply
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result
from strategies.base import Order
from strategies.early_stop import EarlyStop
from strategies.ldes import Ldes


def expect_rounds(job: Job, training_sites: int | None = None) -> None:
    """Scores before and after at every site; between them, the rounds and a closing check."""
    training = (training_sites or len(job.sites)) * (job.recipe.method.rounds + 1)
    job.expect(2 * len(job.sites) + training)


def to_all(job: Job, action: str, adapter: Tensors) -> dict[str, Order]:
    return dict.fromkeys(job.sites, Order(action, adapter))


def score_before(job: Job, start: Tensors) -> None:
    job.ask("before", "Scoring the starting model", to_all(job, "score", start))


def closing_check(job: Job, rounds: int, orders: Mapping[str, Order]) -> dict[str, Reply]:
    """The last round's check, which has no next training request to ride with."""
    if not orders:
        return {}
    return job.ask("check", "Checking the last round", orders, round_number=rounds)


def score_after(job: Job, rounds: int, orders: Mapping[str, Order]) -> dict[str, Reply]:
    return job.ask("after", "Scoring the result", orders, round_number=rounds)


def train_to_best(job: Job, strategy: Ldes | EarlyStop) -> Result:
    """Rounds until the strategy stops by itself; its result comes from the best checks."""
    expect_rounds(job)
    score_before(job, strategy.model)
    rounds = job.run_rounds("train", strategy)
    unchecked = {} if strategy.finished else to_all(job, "check", strategy.model)
    best = strategy.result(rounds, closing_check(job, rounds, unchecked))
    score_after(job, rounds, to_all(job, "score", best))
    return Result(rounds, strategy.finished, {"adapter": best, "last_adapter": strategy.model})
