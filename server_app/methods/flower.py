"""FedAdam, FedYogi, FedMedian, FedTrimmedAvg and Krum: FedAvg's sites, Flower's aggregation."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.flowers_own import FlowersOwn, lack_of_sites
from strategies.merger import Merger


def run(job: Job, start: Tensors) -> Result:
    if weakness := lack_of_sites(job.recipe.method, job.per_round):
        job.warn(weakness)
    stages.score_before(job, start)
    strategy = FlowersOwn(Merger.from_recipe(job.recipe), start, job.recipe.method)
    rounds = job.run_rounds("train", strategy)
    return stages.end_together(job, rounds, strategy.model)
