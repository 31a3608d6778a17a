"""FeSEM (Long et al., 2023): k-means on the sites' weights, and one model for each cluster.

Sites train as in FedProx, held to their cluster's model.
"""

from fedloom.tensors import Tensors, is_statistic
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.clustered import Clustered, Grouping
from strategies.merger import Merger


def run(job: Job, start: Tensors) -> Result:
    recipe, method = job.recipe, job.recipe.method
    stages.score_before(job, start)
    names = [name for name in start if not is_statistic(name)]
    grouping = Grouping(names, by_direction=False, clusters=method.clusters, seed=recipe.seed)
    strategy = Clustered(Merger.from_recipe(recipe), start, grouping, method.check_every)
    rounds = job.run_rounds("train", strategy)
    return stages.end_apart(job, rounds, strategy.model_for, strategy.cluster_of)
