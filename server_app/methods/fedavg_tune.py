"""FedAvg for `method.global_share` of the rounds. Each site then tunes the result by itself."""

from fedloom.recipe.catalog import OWN
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.alone import Alone


def run(job: Job, start: Tensors) -> Result:
    method = job.recipe.method
    stages.score_before(job, start)
    shared = stages.fedavg(job, start)
    job.run_rounds("train", shared, at_most=method.global_rounds)
    return stages.train_alone(job, "tune", Alone(shared.model, method.check_every, {}, prefix=OWN))
