"""FeMAM (arXiv 2405.16472): grow a level, let each site keep or delete it, and again.

The first level is one global model, the last is each site's own, and those between have a model
for each cluster. A site's predictor is the sum of the levels that it kept. A level ends when the
sites' mean validation loss stops falling, or when the rounds for such levels are used up.

Departures: levels are summed and not averaged, so a new one changes no prediction; a level that
has converged goes back to its best check; cluster levels end once no site keeps one. With
`method.tiers`, the clusters are found once, and the levels go from coarse ones to fine ones.
"""

import math
from collections.abc import Callable

from fedloom.messages import Reply
from fedloom.methods.patience import Patience
from fedloom.methods.personalised import OWN, global_rounds, personal_rounds
from fedloom.tensors import Tensors
from fedloom.tensors.levels import blank_level
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.alone import Alone
from strategies.base import Order, RoundStrategy
from strategies.clustered import Clustered, Grouping
from strategies.early_stop import EarlyStop
from strategies.momentum import WithMomentum
from strategies.tiers import FirstLevel, InClusters
from tasks.models.shared_levels import save_shared_levels


def run(job: Job, start: Tensors) -> Result:
    method = job.recipe.method
    first_rounds = global_rounds(method, stages=min(method.levels, 3))
    stages.score_before(job, start)

    def left() -> int:
        return method.rounds - personal_rounds(method) - job.rounds_used

    first, tiers, rounds = _first_level(job, start, first_rounds, left)
    sites = _offer_first_level(job, 1, first, holders=[])
    if method.tiers and not tiers:  # no cluster level follows, after which to offer it again
        sites = _offer_first_level(job, 1, first, sites)
    shared = {1: [first]}

    for level in range(2, 2 + len(tiers) if method.tiers else method.levels):
        if left() < 1:
            break
        strategy: Clustered | InClusters
        if method.tiers:
            strategy = _tier_level(job, first, tiers[level - 2])
            at_most = math.ceil(left() / (len(tiers) + 2 - level))
        else:
            strategy, at_most = stages.cluster_level(job, first), left()
        rounds = _grow(job, level, _watched(job, strategy), sites, at_most)
        orders = {
            site: _judging(level, "cluster", strategy.model_for(site), strategy.cluster_of(site))
            for site in sites
        }
        reports = [reply.report for reply in _prune(job, level, orders, rounds).values()]
        sites = _offer_first_level(job, level, first, sites)
        if any(one.kept and one.validation_loss is not None for one in reports):
            shared[level] = strategy.models
        elif not method.tiers:
            break

    if (level := method.levels) > 1:
        own = Alone({}, method.check_every, {}, prefix=OWN)
        rounds = job.run_rounds(f"level-{level}", own, sites, name="personal level")
        order = Order(
            f"{OWN}judge", options=own.options, facts={"level": level, "kind": "personal"}
        )
        _prune(job, level, dict.fromkeys(sites, order), rounds)
        sites = _offer_first_level(job, level, first, sites)

    scored = stages.score_after(job, rounds, dict.fromkeys(sites, Order("keep")))
    save_shared_levels(shared, job.output.levels)
    return Result(rounds, job.rounds_used < method.rounds, kept_at_sites=list(scored))


def _first_level(
    job: Job, start: Tensors, at_most: int, left: Callable[[], int]
) -> tuple[Tensors, list[dict[str, int]], int]:
    """Its model, the tiers of clusters if they are found here, and its last round."""
    method = job.recipe.method
    if not method.tiers:
        as_one = Grouping((), by_direction=False, clusters=1, seed=0)
        one = stages.variant(Clustered, job, start, grouping=as_one)
        rounds = _grow(job, 1, _watched(job, one), job.sites, at_most)
        return one.models[0], [], rounds
    first = stages.variant(
        FirstLevel, job, start, names=job.task.last_layer(start), momentum=method.server_momentum
    )
    watched = _watched(job, first)
    rounds = _grow(job, 1, watched, job.sites, at_most)
    tiers = first.tiers(method.levels - 2, method.clusters)
    if not tiers and not watched.finished and left() > 0:  # like sites gain most together
        rounds = _grow(job, 1, watched, job.sites, left(), "/more")
    return first.model, tiers, rounds


def _tier_level(job: Job, first: Tensors, members: dict[str, int]) -> InClusters:
    blank = blank_level(first, job.task.last_layer(first))
    momentum = job.recipe.method.server_momentum
    each = [
        stages.variant(WithMomentum, job, blank, momentum=momentum) for _ in set(members.values())
    ]
    return InClusters(members, each)


def _watched(job: Job, strategy: RoundStrategy) -> RoundStrategy:
    if job.recipe.privacy and job.recipe.method.tiers:  # a noisy check would end it by chance
        return strategy
    return EarlyStop(strategy, Patience.of(job.recipe))


def _grow(
    job: Job, level: int, strategy: RoundStrategy, sites: list[str], at_most: int, part: str = ""
) -> int:
    stage, name = f"level-{level}{part}", f"level {level}"
    rounds = job.run_rounds(
        stage, strategy, sites, at_most=at_most, name=name, is_new_model=level > 1
    )
    if isinstance(strategy, EarlyStop) and strategy.finished:
        strategy.rewind()
    return rounds


def _prune(job: Job, level: int, orders: dict[str, Order], rounds: int) -> dict[str, Reply]:
    stage, title = f"level-{level}/judge", f"Judging level {level}"
    return job.ask(stage, title, orders, round_number=rounds, keep_state=True)


def _offer_first_level(job: Job, after: int, model: Tensors, holders: list[str]) -> list[str]:
    """The sites that hold it now. The others sit the next level out, and are offered it again."""
    held = set(holders)
    orders = {site: _judging(1, "global", model) for site in job.sites if site not in held}
    if not orders:
        return holders
    stage = f"level-{after}/{'catch-up' if holders else 'judge'}"
    taken = job.ask(
        stage,
        "Handing out level 1",
        orders,
        round_number=job.rounds_used,
        keep_state=True,
        among=job.sites,
    )
    return [site for site in job.sites if site in held or site in taken]


def _judging(level: int, kind: str, model: Tensors, cluster: int | None = None) -> Order:
    facts: dict[str, int | str] = {"level": level, "kind": kind}
    return Order("judge", model, facts=facts if cluster is None else facts | {"cluster": cluster})
