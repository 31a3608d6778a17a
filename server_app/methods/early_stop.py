"""FedAvg until the sites' mean validation loss stops falling, then its best global adapter."""

from fedloom.patience import Patience
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.early_stop import EarlyStop
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger


def run(job: Job, start: Tensors) -> Result:
    method = job.recipe.method
    fedavg = LoraFedAvg(Merger.from_recipe(job.recipe), start, method.check_every)
    return stages.train_to_best(job, EarlyStop(fedavg, Patience(method.patience, method.min_delta)))
