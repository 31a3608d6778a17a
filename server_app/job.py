"""The one round loop. A method is a script of named stages: `ask`, `run_rounds` or `compute`.

After a crash the script starts from the top. Finished stages return what they saved, and the
open one sends the same requests again, which sites answer from their stores.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from fedloom.errors import JobError
from fedloom.masking.choice import why_not_masked
from fedloom.messages import FIRST_ROUND, LAST_ROUND, Options, Reply, Report
from fedloom.recipe import Recipe
from fedloom.tensors import Snapshot
from server_app.federation.base import Federation
from server_app.outputs.folder import OutputFolder
from server_app.rounds.checkpoint import Checkpoint, Record
from server_app.rounds.exchange import Exchange, Link, RequestBuilder
from server_app.rounds.masked import MaskedExchange
from server_app.rounds.participation import chosen_for, in_rounds, per_round
from server_app.rounds.progress import Progress, SiteState
from server_app.transport.base import Transport
from strategies.base import Order, RoundResult, RoundStrategy
from tasks.base import Placement, Task
from tasks.models.devices import using_threads
from tasks.registry import build_task


@dataclass(frozen=True)
class Setting:
    """What a job runs with, from its start to its end."""

    request_builder: RequestBuilder
    recipe: Recipe
    task: Task
    placement: Placement
    federation: Federation
    output: OutputFolder
    checkpoint: Checkpoint
    progress: Progress
    # For work at the coordinator alone, where idle workers leave it more cores than its own.
    spare_cores: int | None = field(default=None, kw_only=True)


class Job:
    def __init__(
        self, setting: Setting, transport: Transport, on_saved: Callable[[list[Record]], None]
    ) -> None:
        self.recipe, self.task = setting.recipe, setting.task
        self.federation, self.output = setting.federation, setting.output
        self.sites = list(setting.federation.sites)
        # How many of them are chosen to train.
        self.per_round = per_round(self.recipe, len(in_rounds(self.recipe, self.sites, False)))
        self._in_rounds = in_rounds(self.recipe, self.sites, bool(setting.request_builder.masking))
        self.placement = setting.placement
        self.warnings: list[str] = []
        self.rounds_used = 0  # by all stages so far; the next one's rounds are numbered on from it
        self._request_builder = setting.request_builder
        self._checkpoint = setting.checkpoint
        self._progress = setting.progress
        self._spare_cores = setting.spare_cores
        self._link = Link(
            transport,
            self.recipe.federation,
            setting.progress,
            setting.checkpoint,
            self.output.checkpoint.parent,  # a temporary folder may itself be in memory
            self.federation.signed_roster,
            why_not_masked(self.recipe, len(self.sites)) or self.federation.why_plain(self.recipe),
        )
        self._on_saved = on_saved
        self._basis: dict[str, str] = {}
        self._lost_last_round = False
        self._last_notice: str | None = None

    def warn(self, text: str, in_outputs: bool = True) -> None:
        self.warnings += [text] * in_outputs
        self._progress.warn(text)

    @property
    def is_masked(self) -> bool:
        return self._request_builder.masking is not None

    def settle(self, **keys: object) -> None:
        """Sets keys of [task] that a stage has found, for the sites too, and for the predictor."""
        self.recipe = self.recipe.with_task(**keys)
        self.task = build_task(self.recipe, self.placement)
        told = {site: own.with_task(**keys) for site, own in self._request_builder.recipes.items()}
        self._request_builder = replace(self._request_builder, recipes=told)

    def compute(self, stage: str, title: str | None, work: Callable[[], Snapshot]) -> Snapshot:
        """A stage at the coordinator alone."""
        if saved := self._checkpoint.stage(stage):
            return saved
        if title:
            self._progress.note(f"{title}.")
        with using_threads(self._spare_cores):
            self._checkpoint.save_stage(stage, work(), [])
        saved = self._checkpoint.stage(stage)  # read back, so that a resumed job sees the same
        assert saved is not None
        return saved

    def expect(self, requests: int) -> None:
        """Says how many requests may still follow, for the estimate of the time left."""
        self._progress.requests_left = requests

    def ask(
        self,
        stage: str,
        title: str,
        orders: Mapping[str, Order],
        *,
        round_number: int = 0,
        keep_state: bool = False,
        among: Sequence[str] | None = None,
    ) -> dict[str, Reply]:
        """A stage of one exchange.

        Sites forget it afterwards unless `keep_state` is set. That is what lets a finished job
        take more rounds and still equal one that was given them from the start. The quorum
        is a share of the sites `among`, or else of those that have an order.
        """
        saved = self._checkpoint.stage(stage)
        missed = saved is not None and orders.keys() - saved.values["reports"].keys()
        if saved and saved.values.get("is_summed"):  # a second sum would differ by those sites
            missed = saved.values["is_void"] and not missed  # the same cohort can still complete it
        # While no later stage builds on it, the sites that missed it get another chance. Not so if
        # they keep its state: the others may have moved on from it in a round that is not saved.
        if saved is None or (missed and not keep_state and self._checkpoint.reopen_if_last(stage)):
            members = among or list(orders)
            done = self._exchange(stage, title, round_number, orders, members, "scoring")
            if done.void and not done.replies:
                raise JobError(
                    f"{title}: {done.void}. The others mask a release only once. Resume the job "
                    "when all are back, or start a new one."
                )
            reports = {site: reply.report.model_dump() for site, reply in done.replies.items()}
            basis = self._basis | done.answered() if keep_state else None
            saved = Snapshot(
                {
                    "reports": reports,
                    "basis": basis,
                    "is_summed": done.is_summed,
                    "is_void": bool(done.void),
                },
                {site: dict(one.tensors) for site, one in done.replies.items() if one.tensors},
            )
            self._save(stage, saved, [*map(done.record, orders), *done.other_records()])
        self._basis = saved.values["basis"] or self._basis
        return {
            site: Reply(Report.model_validate(report), saved.tensors.get(site, {}))
            for site, report in saved.values["reports"].items()
        }

    def run_rounds(
        self,
        stage: str,
        strategy: RoundStrategy,
        sites: Sequence[str] | None = None,
        *,
        at_most: int | None = None,
        name: str | None = None,
        is_new_model: bool = False,
    ) -> int:
        """Drives `strategy` until it finishes, has had `at_most` rounds or reaches the job's cap.

        A falling rate reaches zero as the stage ends. It starts as far down as the job has got,
        or at the top for a new model. Returns the number of the last round that trained.
        """
        sites, cap, first = sites or self._in_rounds, self.recipe.method.rounds, self.rounds_used
        last = cap if at_most is None else min(first + at_most, cap)
        asked = trained = first
        span: Options = {}
        if self.recipe.train.is_scheduled and (last < cap or is_new_model):
            span = {FIRST_ROUND: first + 1 if is_new_model else 1, LAST_ROUND: last}
        count = len(sites) if strategy.shares_nothing else per_round(self.recipe, len(sites))
        strategy.drawn_from = sites if count < len(sites) else ()
        if saved := self._checkpoint.stage(stage):
            strategy.restore(Snapshot(saved.values["strategy"], saved.tensors))
            asked, trained, self._basis = (saved.values[k] for k in ("asked", "trained", "basis"))
            self._progress.requests_left -= count * (asked - first)
            if strategy.finished:
                self._progress.note(f"The method stopped by itself after round {trained}.")

        while asked < last and not strategy.finished:
            asked += 1
            chosen = chosen_for(self.recipe, asked, sites) if strategy.drawn_from else sites
            title = f"Round {asked} of {cap}" + (f", {name}" if name else "")
            result, records = self._round(stage, title, asked, strategy, chosen, span)
            trained += result.trained
            state = strategy.save()
            values = {"asked": asked, "trained": trained, "basis": self._basis}
            self._save(stage, Snapshot(values | {"strategy": state.values}, state.tensors), records)
        self.rounds_used = asked
        return trained

    def run_opening(self, stage: str, title: str, strategy: RoundStrategy, rounds: int) -> None:
        """Rounds of all sites before the method's own, which they do not count towards."""
        number, is_over = 0, False
        if saved := self._checkpoint.stage(stage):
            strategy.restore(Snapshot(saved.values["strategy"], saved.tensors))
            number, is_over = saved.values["asked"], saved.values["is_over"]
        while number < rounds and not is_over:
            number += 1
            orders, shown = strategy.plan(number, self._in_rounds), f"{title}, round {number}"
            done = self._exchange(stage, shown, number, orders, self._in_rounds, "training")
            self._apply(strategy, done)
            state, is_over = strategy.save(), strategy.finished
            values = {"asked": number, "is_over": is_over, "strategy": state.values}
            records = [*map(done.record, self._in_rounds), *done.other_records()]
            self._save(stage, Snapshot(values, state.tensors), records)

    def _round(
        self,
        stage: str,
        title: str,
        number: int,
        strategy: RoundStrategy,
        chosen: Sequence[str],
        span: Options,
    ) -> tuple[RoundResult, list[Record]]:
        """Its uploads leave the disk when this returns."""
        planned = strategy.plan(number, chosen)
        orders = {site: replace(one, options=one.options | span) for site, one in planned.items()}
        done = self._exchange(stage, title, number, orders, chosen, "training")
        result = self._apply(strategy, done)
        self._basis = self._basis | done.answered()
        self._progress.requests_left -= len(chosen) - len(orders)
        records = [*map(done.record, chosen), *done.other_records()]
        return result, [record | _outcome(result, record["site"]) for record in records]

    def _apply(self, strategy: RoundStrategy, done: Exchange) -> RoundResult:
        is_lost = done.void is not None and not done.replies
        if is_lost and self._lost_last_round:  # or one site could use up all rounds, and the budget
            raise JobError(
                f"{done.title}: {done.void}, like the round before. Finished rounds are saved. Fix "
                "the cause, and resume."
            )
        self._lost_last_round = is_lost
        result = RoundResult() if is_lost else strategy.apply(done.number, done.replies)
        if done.is_summed:  # these two would be those of equal updates
            result = RoundResult(result.trained, warning=result.warning)
        if result.warning:
            self._progress.warn(f"{done.title}: {result.warning}.")
        return result

    def _exchange(
        self,
        stage: str,
        title: str,
        number: int,
        orders: Mapping[str, Order],
        members: Sequence[str],
        activity: SiteState,
    ) -> Exchange:
        wire = self.recipe.federation.wire
        requests = self._request_builder.requests(stage, number, orders, self._basis, wire)
        kind = MaskedExchange if self._request_builder.masking and requests else Exchange
        exchange = kind(stage, number, title, members, orders, requests)
        exchange.carry_out(self._link, activity)
        if exchange.notice not in (None, self._last_notice):
            self._progress.warn(f"{title}: {exchange.notice}.")
            self._last_notice = exchange.notice
        return exchange

    def _save(self, stage: str, state: Snapshot, records: list[Record]) -> None:
        self._checkpoint.save_stage(stage, state, records)
        self._on_saved(records)


def _outcome(result: RoundResult, site: str) -> Record:
    values = {
        "counted": result.trained,
        "weight": result.weights.get(site),
        "merge_error": result.merge_error,
        "warning": result.warning,
    }
    return {key: value for key, value in values.items() if value is not None}
