"""The yardstick for what pooling the data would give. Simulation only.

One extra site holds every site's rows, and takes as many steps a round as its chosen sites would.
"""

from fedloom.storage.site_folder import POOL
from fedloom.tensors import Tensors, layout_of
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.alone import Alone
from strategies.base import Order


def run(job: Job, start: Tensors) -> Result:
    recipe = job.recipe
    stages.score_before(job, start)

    strategy = Alone(start, recipe.method.check_every, {}, stands_for=job.per_round)
    job.expect(recipe.method.rounds + 1)
    rounds = job.run_rounds("train", strategy, [POOL])
    checks = stages.closing_check(job, rounds, strategy.closing_checks([POOL]))
    order = strategy.keep_best([POOL], rounds, checks)[POOL]
    fetch = Order("hand_over", order.tensors, order.options, layout_of(start))
    fetched = job.ask("fetch", "Fetching the result", {POOL: fetch}, round_number=rounds)
    best = dict(fetched[POOL].tensors)
    stages.score_after(job, rounds, stages.to_all(job, "score", best))
    return Result(rounds, strategy.finished, best)
