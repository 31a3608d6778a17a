"""FedAvg, and the methods that differ from it only at the sites."""

from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger


def run(job: Job, start: Tensors) -> Result:
    recipe, method = job.recipe, job.recipe.method
    stages.score_before(job, start)

    merger = Merger.from_recipe(recipe)
    if method.traits.needs == "head":
        merger.private = job.task.last_layer(start)
    strategy = LoraFedAvg(merger, start, method.check_every)
    rounds = job.run_rounds("train", strategy)

    # With weights that stay home, each site completes the global ones to a predictor of its own.
    if method.traits.personal or (recipe.task.uses_lora and recipe.lora.rule.private_b):
        return stages.end_apart(
            job, rounds, lambda site: strategy.merger.offer(strategy.model, site)
        )
    return stages.end_together(job, rounds, strategy.model)
