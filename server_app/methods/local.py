"""The yardstick for joining at all: every site trains alone and keeps its own result."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.alone import Alone


def run(job: Job, start: Tensors) -> Result:
    recipe = job.recipe
    stages.score_before(job, start)
    strategy = Alone(start, recipe.method.check_every, recipe.lora.site_ranks)
    return stages.train_alone(job, "train", strategy)
