"""FedAvg until the sites' mean validation loss stops falling, then its best global adapter."""

from fedloom.methods.patience import Patience
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.early_stop import EarlyStop


def run(job: Job, start: Tensors) -> Result:
    method = job.recipe.method
    fedavg = stages.fedavg(job, start)
    return stages.train_to_best(job, EarlyStop(fedavg, Patience(method.patience, method.min_delta)))
