"""The scripts of FeMAM's baselines, which end with a predictor for each site."""

from collections.abc import Sequence
from functools import partial

from fedloom.methods.personalised import OWN, global_rounds
from fedloom.tensors import Tensors, is_statistic
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.additive import Additive
from strategies.alone import Alone
from strategies.clustered import Clustered, Grouping


def completed_at_sites(job: Job, start: Tensors, private: Sequence[str] = ()) -> Result:
    """FedAvg, after which each site completes the global weights to a predictor of its own."""
    stages.score_before(job, start)
    strategy = stages.fedavg(job, start)
    strategy.merger.private = list(private)
    rounds = job.run_rounds("train", strategy)
    return stages.end_apart(job, rounds, partial(strategy.merger.offer, strategy.model))


def own_head(job: Job, start: Tensors) -> Result:
    return completed_at_sites(job, start, private=job.task.last_layer(start))


def fedavg_tune(job: Job, start: Tensors) -> Result:
    """FedAvg for `method.global_share` of the rounds. Each site then tunes the result by itself."""
    method = job.recipe.method
    stages.score_before(job, start)
    shared = stages.fedavg(job, start)
    job.run_rounds("train", shared, at_most=global_rounds(method))
    return stages.train_alone(job, "tune", Alone(shared.model, method.check_every, {}, prefix=OWN))


def fesem(job: Job, start: Tensors) -> Result:
    """FeSEM (Long et al., 2023): k-means on the sites' weights, and one model for each cluster.

    Sites train as in FedProx, held to their cluster's model.
    """
    stages.score_before(job, start)
    names, clusters = [name for name in start if not is_statistic(name)], job.recipe.method.clusters
    grouping = Grouping(names, by_direction=False, clusters=clusters, seed=job.recipe.seed)
    strategy = stages.variant(Clustered, job, start, grouping=grouping)
    rounds = job.run_rounds("train", strategy)
    return stages.end_apart(job, rounds, strategy.model_for, strategy.cluster_of)


def fedcam(job: Job, start: Tensors) -> Result:
    """FedAvg to warm up, then a global and a cluster's model whose outputs are added."""
    stages.score_before(job, start)
    shared = stages.fedavg(job, start)
    job.run_rounds("warm-up", shared, at_most=global_rounds(job.recipe.method), name="warm-up")
    clustered = stages.cluster_level(job, shared.model)
    strategy = Additive(shared, clustered)
    rounds = job.run_rounds("train", strategy, is_new_model=True)
    return stages.end_apart(job, rounds, strategy.model_for, clustered.cluster_of)
