"""FeMAM (arXiv 2405.16472): grow a level, let each site keep or delete it, and again.

The first level is one global model, the last is each site's own, and those between have a model
for each cluster. A site's predictor is the sum of the levels that it kept. A level ends when the
sites' mean validation loss stops falling, or when the rounds for such levels are used up.

Departures: levels are summed and not averaged, so a new one changes no prediction; a level that
has converged goes back to its best check; cluster levels end once no site keeps one.
"""

from fedloom.messages import Reply
from fedloom.methods.patience import Patience
from fedloom.methods.personalised import OWN, global_rounds
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result, stages
from strategies.alone import Alone
from strategies.base import Order
from strategies.clustered import Clustered, Grouping
from strategies.early_stop import EarlyStop
from tasks.models.shared_levels import save_shared_levels


def run(job: Job, start: Tensors) -> Result:
    method = job.recipe.method
    first_rounds = global_rounds(method, stages=min(method.levels, 3))
    # Cluster levels must leave these to the personal one.
    wanted = round(method.personal_share * method.rounds)
    own_rounds = max(1, min(wanted, method.rounds - first_rounds - 1))
    stages.score_before(job, start)

    as_one = Grouping((), by_direction=False, clusters=1, seed=0)
    first = stages.variant(Clustered, job, start, grouping=as_one)
    rounds = _grow(job, 1, first, job.sites, first_rounds)
    sites = _offer_first_level(job, 1, first.models[0], holders=[])
    shared = {1: first.models}

    for level in range(2, method.levels):
        if (left := method.rounds - own_rounds - job.rounds_used) < 1:
            break
        strategy = stages.cluster_level(job, first.models[0])
        rounds = _grow(job, level, strategy, sites, left)
        orders = {
            site: _judging(level, "cluster", strategy.model_for(site), strategy.cluster_of(site))
            for site in sites
        }
        reports = [reply.report for reply in _prune(job, level, orders, rounds).values()]
        gained = any(one.kept and one.validation_loss is not None for one in reports)
        sites = _offer_first_level(job, level, first.models[0], sites)
        if not gained:
            break
        shared[level] = strategy.models

    if (level := method.levels) > 1:
        own = Alone({}, method.check_every, {}, prefix=OWN)
        rounds = job.run_rounds(f"level-{level}", own, sites, name="personal level")
        order = Order(
            f"{OWN}judge", options=own.options, facts={"level": level, "kind": "personal"}
        )
        _prune(job, level, dict.fromkeys(sites, order), rounds)
        sites = _offer_first_level(job, level, first.models[0], sites)

    scored = stages.score_after(job, rounds, dict.fromkeys(sites, Order("keep")))
    save_shared_levels(shared, job.output.levels)
    return Result(rounds, job.rounds_used < method.rounds, kept_at_sites=list(scored))


def _grow(job: Job, level: int, strategy: Clustered, sites: list[str], at_most: int) -> int:
    watched = EarlyStop(strategy, Patience.of(job.recipe))
    rounds = job.run_rounds(
        f"level-{level}", watched, sites, at_most=at_most, name=f"level {level}"
    )
    if watched.finished:
        watched.rewind()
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
