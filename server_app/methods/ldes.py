"""LDES: rounds until every site has paused, then the mean of the sites' best adapters."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.ldes import Ldes
from strategies.merger import Merger


def run(job: Job, start: Tensors) -> Result:
    method = job.recipe.method
    strategy = Ldes(Merger.from_recipe(job.recipe), start, method.check_every, method.best)
    return stages.train_to_best(job, strategy)
