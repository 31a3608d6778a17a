"""The scripts of the methods that end with one model for all sites, and of the yardsticks."""

import sys

from flwr.serverapp import strategy as flower

from fedloom.methods.patience import Patience, watched
from fedloom.storage.site_folder import POOL
from fedloom.tensors import Tensors, layout_of
from server_app.job import Job
from server_app.methods import Result, stages
from server_app.methods.personalised import completed_at_sites
from strategies.alone import Alone
from strategies.base import Order, RoundStrategy
from strategies.early_stop import EarlyStop
from strategies.flowers_own import FlowersOwn
from strategies.ldes import Ldes
from strategies.scaffold import Scaffold


def fedavg(job: Job, start: Tensors) -> Result:
    """Also for the methods that differ from it only at the sites."""
    if job.recipe.task.uses_lora and job.recipe.lora.rule.private_b:
        return completed_at_sites(job, start)
    return _train_together(job, stages.fedavg(job, start))


def scaffold(job: Job, start: Tensors) -> Result:
    """FedAvg whose sites correct their steps for how their gradients differ from the mean."""
    return _train_together(job, stages.variant(Scaffold, job, start))


def ldes(job: Job, start: Tensors) -> Result:
    """The paper's ends when every site has paused. Repeated updates go on while the mean falls."""
    method = job.recipe.method
    if method.best != "update":
        return _train_to_best(job, stages.variant(Ldes, job, start, best=method.best))
    # One check more, in which the sites that have just resumed can mend what repeating did.
    patience = Patience(method.patience + 1, method.min_delta)
    return _train_to_best(job, EarlyStop(stages.fedavg(job, start), patience, watched(job.recipe)))


def early_stop(job: Job, start: Tensors) -> Result:
    """FedAvg until the sites' mean validation loss stops falling, then its best global adapter."""
    patience = Patience.of(job.recipe)
    return _train_to_best(job, EarlyStop(stages.fedavg(job, start), patience, watched(job.recipe)))


def fedadam(job: Job, start: Tensors) -> Result:
    return _aggregate_by(flower.FedAdam(eta=job.recipe.method.server_rate), job, start)


def fedyogi(job: Job, start: Tensors) -> Result:
    return _aggregate_by(flower.FedYogi(eta=job.recipe.method.server_rate), job, start)


def fedmedian(job: Job, start: Tensors) -> Result:
    return _aggregate_by(flower.FedMedian(), job, start)


def fedtrimmedavg(job: Job, start: Tensors) -> Result:
    if (trim := job.recipe.method.trim) and not int(trim * job.per_round):
        job.warn(f"method.trim = {trim:g} of {job.per_round} sites is none, so nothing is trimmed.")
    return _aggregate_by(flower.FedTrimmedAvg(beta=trim), job, start)


def krum(job: Job, start: Tensors) -> Result:
    malicious = job.recipe.method.malicious
    if job.per_round < (needed := 2 * malicious + 3):
        job.warn(f"Krum withstands {malicious} malicious sites only among {needed} or more.")
    return _aggregate_by(flower.Krum(num_malicious_nodes=malicious), job, start)


def local(job: Job, start: Tensors) -> Result:
    """The yardstick for joining at all: every site trains alone and keeps its own result."""
    stages.score_before(job, start)
    strategy = Alone(start, job.recipe.method.check_every, job.recipe.lora.site_ranks)
    return stages.train_alone(job, "train", strategy)


def central(job: Job, start: Tensors) -> Result:
    """The yardstick for what pooling the data would give. Simulation only.

    One extra site holds all sites' rows, and takes as many steps a round as the chosen sites would.
    """
    stages.score_before(job, start)
    strategy = Alone(start, job.recipe.method.check_every, {}, stands_for=job.per_round)
    job.expect(job.recipe.method.rounds + 1)
    rounds = job.run_rounds("train", strategy, [POOL])
    checks = stages.closing_check(job, rounds, strategy.closing_checks([POOL]))
    order = strategy.keep_best([POOL], rounds, checks)[POOL]
    fetch = Order("hand_over", order.tensors, order.options, layout_of(start))
    fetched = job.ask("fetch", "Fetching the result", {POOL: fetch}, round_number=rounds)
    best = dict(fetched[POOL].tensors)
    stages.score_after(job, rounds, stages.to_all(job, "score", best))
    return Result(rounds, strategy.finished, best)


def zero_shot(job: Job, start: Tensors) -> Result:
    """The yardstick for learning a prompt at all: the frozen model, prompted with plain words."""
    job.ask("before", "Scoring the plain words", stages.to_all(job, "score", {}))
    stages.score_after(job, 0, stages.to_all(job, "score", {}))
    return Result(0, shared={})


def evaluate(job: Job, start: Tensors) -> Result:
    """External validation: every site scores the given weights, and none trains."""
    stages.score_after(job, 0, stages.to_all(job, "score", start))
    return Result(0)


def _train_together(job: Job, strategy: RoundStrategy) -> Result:
    if job.recipe.eval.keep_best:
        return _train_to_best(job, EarlyStop(strategy, Patience(sys.maxsize), watched(job.recipe)))
    stages.score_before(job, strategy.model)
    rounds = job.run_rounds("train", strategy)
    return stages.end_together(job, rounds, strategy.model)


def _train_to_best(job: Job, strategy: Ldes | EarlyStop) -> Result:
    """Rounds until the strategy stops by itself; its result comes from the best checks."""
    stages.score_before(job, strategy.model)
    rounds = job.run_rounds("train", strategy)
    unchecked = {} if strategy.finished else stages.to_all(job, "check", strategy.model)
    checks = stages.closing_check(job, rounds, unchecked)
    best, facts = strategy.result(rounds, checks), {}
    if (name := job.recipe.eval.keep_best) and isinstance(strategy, EarlyStop):
        facts["best_round"] = strategy.best_round(rounds, checks)
        if facts["best_round"] is None:
            job.warn(f"No site's validation rows gave a {name}, so the last round is kept.")
    stages.score_after(job, rounds, stages.to_all(job, "score", best))
    return Result(rounds, strategy.finished, best, strategy.model, facts=facts)


def _aggregate_by(rule: flower.Strategy, job: Job, start: Tensors) -> Result:
    return _train_together(job, stages.variant(FlowersOwn, job, start, rule=rule))
