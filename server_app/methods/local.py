"""The yardstick for joining at all: every site trains alone and keeps its own adapter."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.alone import Alone


def run(job: Job, start: Tensors) -> Result:
    recipe = job.recipe
    stages.score_before(job, start)

    strategy = Alone(start, recipe.method.check_every, recipe.lora.site_ranks)
    rounds = job.run_rounds("train", strategy)
    checks = stages.closing_check(job, rounds, strategy.closing_checks(job.sites))
    scored = stages.score_after(job, rounds, strategy.keep_best(job.sites, rounds, checks))
    return Result(rounds, strategy.finished, kept_at_sites=list(scored))
