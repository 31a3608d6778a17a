"""SCAFFOLD: FedAvg whose sites correct their steps for how their gradients differ from the mean."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.scaffold import Scaffold


def run(job: Job, start: Tensors) -> Result:
    stages.score_before(job, start)
    strategy = Scaffold(stages.fedavg(job, start))
    rounds = job.run_rounds("train", strategy)
    return stages.end_together(job, rounds, strategy.model)
