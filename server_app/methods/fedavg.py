"""FedAvg, and FedProx, which differs only at the sites. The result is the last global adapter."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.base import Order
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger


def run(job: Job, start: Tensors) -> Result:
    stages.score_before(job, start)

    strategy = LoraFedAvg(Merger.from_recipe(job.recipe), start, job.recipe.method.check_every)
    rounds = job.run_rounds("train", strategy)

    # With a private B, each site completes the global A to a predictor of its own.
    personal = job.recipe.lora.rule.private_b and job.recipe.task.uses_lora
    final = {
        site: strategy.merger.offer(strategy.model, site) if personal else strategy.model
        for site in job.sites
    }
    stages.closing_check(job, rounds, {site: Order("check", final[site]) for site in job.sites})
    scored = stages.score_after(
        job, rounds, {site: Order("score", final[site], {"keep": personal}) for site in job.sites}
    )
    if personal:
        return Result(rounds, kept_at_sites=list(scored))
    return Result(rounds, shared=strategy.model)
