"""FedCAM: FedAvg to warm up, then a global and a cluster's model whose outputs are added."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.additive import Additive


def run(job: Job, start: Tensors) -> Result:
    stages.score_before(job, start)
    shared = stages.fedavg(job, start)
    job.run_rounds("warm-up", shared, at_most=job.recipe.method.global_rounds, name="warm-up")
    clustered = stages.cluster_level(job, shared.model)
    strategy = Additive(shared, clustered)
    rounds = job.run_rounds("train", strategy)
    return stages.end_apart(job, rounds, strategy.model_for, clustered.cluster_of)
