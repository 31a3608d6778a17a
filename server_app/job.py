"""The one round loop. A method is a script of named stages: `ask`, `run_rounds` or `compute`.

After a crash the script starts from the top. Finished stages return what they saved, and the
open one sends the same requests again, which sites answer from their stores.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from fedloom.errors import JobError
from fedloom.messages import Failure, Instructions, ModelDigests, Reply, Report, Request
from fedloom.recipe import Recipe, SiteRecipe
from fedloom.rounding import Rounder, size_on_the_wire, with_changes
from fedloom.tensors import Snapshot, byte_size
from server_app.checkpoint import Checkpoint, Record
from server_app.courier import Absence, Courier
from server_app.outputs import FORMAT, OutputFolder
from server_app.progress import Progress, SiteState
from server_app.venue import Venue
from strategies.base import Order, RoundResult, RoundStrategy
from tasks.base import Placement, Task
from tasks.devices import using_threads


@dataclass(frozen=True)
class Briefing:
    """What a job's requests say, by site."""

    job: str
    recipes: Mapping[str, SiteRecipe]
    models: Mapping[str, ModelDigests]  # none in simulation, where all share the same files


@dataclass(frozen=True)
class _Round:
    """One exchange with the sites, after validation."""

    stage: str
    number: int
    orders: Mapping[str, Order]
    requests: dict[str, Request]
    replies: dict[str, Reply]
    absences: dict[str, Absence]

    def record(self, site: str) -> Record:
        line: Record = {"format": FORMAT, "stage": self.stage, "round": self.number, "site": site}
        if site not in self.requests:
            return line | {"state": "paused"}
        line |= self.orders[site].facts
        line["bytes_down"] = byte_size(self.requests[site].tensors)
        if absence := self.absences.get(site):
            return line | {"state": absence.state, "reason": absence.reason}
        reply = self.replies[site]
        line["bytes_up"] = size_on_the_wire(reply.tensors, self.requests[site].tensors)
        return line | reply.report.model_dump(exclude_none=True)


@dataclass(frozen=True)
class Setting:
    """What a job runs with, from its start to its end."""

    briefing: Briefing
    recipe: Recipe
    task: Task
    placement: Placement
    venue: Venue
    output: OutputFolder
    checkpoint: Checkpoint
    progress: Progress
    # For work at the coordinator alone, where idle workers leave it more cores than its own.
    spare_cores: int | None = field(default=None, kw_only=True)


class Job:
    def __init__(
        self, setting: Setting, courier: Courier, on_saved: Callable[[list[Record]], None]
    ) -> None:
        self.recipe, self.task = setting.recipe, setting.task
        self.venue, self.output = setting.venue, setting.output
        self.sites = list(setting.venue.sites)
        self.placement = setting.placement
        self.warnings: list[str] = []
        self.rounds_used = 0  # by all stages so far; the next one's rounds are numbered on from it
        self._briefing = setting.briefing
        self._checkpoint = setting.checkpoint
        self._progress = setting.progress
        self._spare_cores = setting.spare_cores
        self._courier = courier
        self._on_saved = on_saved
        self._basis: dict[str, str] = {}

    def warn(self, text: str, in_outputs: bool = True) -> None:
        self.warnings += [text] * in_outputs
        self._progress.warn(text)

    def compute(self, stage: str, title: str | None, work: Callable[[], Snapshot]) -> Snapshot:
        """A stage at the coordinator alone."""
        if self._checkpoint.stage(stage) is None:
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
        # While no later stage builds on it, the sites that missed it get another chance. Not so if
        # they keep its state: the others may have moved on from it in a round that is not saved.
        if saved is None or (missed and not keep_state and self._checkpoint.reopen_if_last(stage)):
            members = among or list(orders)
            done = self._exchange(stage, title, round_number, orders, members, "scoring")
            reports = {site: reply.report.model_dump() for site, reply in done.replies.items()}
            saved = Snapshot(
                {"reports": reports, "basis": self._basis_after(done) if keep_state else None},
                {site: reply.tensors for site, reply in done.replies.items()},
            )
            self._save(stage, saved, [done.record(site) for site in orders])
        self._basis = saved.values["basis"] or self._basis
        return {
            site: Reply(Report.model_validate(report), saved.tensors[site])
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
    ) -> int:
        """Drives `strategy` until it finishes, has had `at_most` rounds or reaches the job's cap.

        Returns the number of the last round that trained.
        """
        sites, cap, first = sites or self.sites, self.recipe.method.rounds, self.rounds_used
        last = cap if at_most is None else min(first + at_most, cap)
        asked = trained = first
        if saved := self._checkpoint.stage(stage):
            strategy.restore(Snapshot(saved.values["strategy"], saved.tensors))
            asked, trained, self._basis = (saved.values[k] for k in ("asked", "trained", "basis"))
            self._progress.requests_left -= len(sites) * (asked - first)
            if strategy.finished:
                self._progress.note(f"The method stopped by itself after round {trained}.")

        while asked < last and not strategy.finished:
            asked += 1
            orders = strategy.plan(asked, sites)
            title = f"Round {asked} of {cap}" + (f", {name}" if name else "")
            done = self._exchange(stage, title, asked, orders, sites, "training")
            result = strategy.apply(asked, done.replies)
            if result.warning:
                self._progress.warn(f"{title}: {result.warning}.")
            trained += result.trained
            self._basis = self._basis_after(done)
            state = strategy.save()
            values = {"asked": asked, "trained": trained, "basis": self._basis}
            self._save(
                stage,
                Snapshot(values | {"strategy": state.values}, state.tensors),
                [done.record(site) | _outcome(result, site) for site in sites],
            )
            self._progress.requests_left -= len(sites) - len(orders)
        self.rounds_used = asked
        return trained

    def _exchange(
        self,
        stage: str,
        title: str,
        number: int,
        orders: Mapping[str, Order],
        members: Sequence[str],
        activity: SiteState,
    ) -> _Round:
        """Sends the orders and validates the replies, which are returned in site order."""
        federation, progress = self.recipe.federation, self._progress
        progress.at_once = min(self._courier.capacity(), len(members))
        progress.stage(title)
        for site in members:
            progress.site(site, "waiting" if site in orders else "paused")

        rounder = Rounder(federation.wire)
        requests = {s: self._request(s, stage, number, orders[s], rounder) for s in orders}
        # The tolerance keeps 0.7 * 10 from rounding up to 8.
        needed = max(1, math.ceil(federation.quorum * len(members) - 1e-9))
        replies: dict[str, Reply] = {}
        absences: dict[str, Absence] = {}
        for delivery in self._courier.exchange(
            requests,
            federation.deadline_seconds,
            on_state=lambda site, is_up: progress.site(site, activity if is_up else "offline"),
            has_quorum=lambda: len(members) - len(requests) + len(replies) >= needed,
        ):
            site, outcome = delivery.site, _vetted(delivery.outcome, orders[delivery.site])
            progress.request_took(delivery.seconds)
            if isinstance(outcome, Reply):
                replies[site] = outcome
                progress.site(site, outcome.report.state, _headline_loss(outcome.report))
                continue
            absences[site] = outcome
            progress.site(site, outcome.state)
            if len(members) - len(absences) < needed:
                raise JobError(_no_quorum(title, absences, needed, len(members)))
            progress.warn(f"{title}: {site} is left out, as {outcome.reason}.")
        return _Round(stage, number, orders, requests, dict(sorted(replies.items())), absences)

    def _request(
        self, site: str, stage: str, number: int, order: Order, rounder: Rounder
    ) -> Request:
        instructions = Instructions(
            job=self._briefing.job,
            site=site,
            stage=stage,
            round=number,
            action=order.action,
            options=order.options,
            recipe=self._briefing.recipes[site],
            model=self._briefing.models.get(site),
            basis=self._basis.get(site),
        )
        return Request(instructions, rounder.rounded(order.tensors, order.expected))

    def _basis_after(self, done: _Round) -> dict[str, str]:
        return self._basis | {site: done.requests[site].digest for site in done.replies}

    def _save(self, stage: str, state: Snapshot, records: list[Record]) -> None:
        self._checkpoint.save_stage(stage, state, records)
        self._on_saved(records)


def _vetted(outcome: Reply | Absence, order: Order) -> Reply | Absence:
    if isinstance(outcome, Absence):
        return outcome
    report = outcome.report
    if report.state == "failed":
        failure = Failure.__members__.get(report.failure or "", Failure.INTERNAL)
        return Absence("failed", failure + (f" ({report.detail})" if report.detail else ""))
    outcome = Reply(report, with_changes(outcome.tensors, order.tensors))
    if defect := order.defect_in(outcome):
        return Absence("rejected", f"its update was rejected: {defect}")
    return outcome


def _outcome(result: RoundResult, site: str) -> Record:
    values = {
        "counted": result.trained,
        "weight": result.weights.get(site),
        "merge_error": result.merge_error,
        "warning": result.warning,
    }
    return {key: value for key, value in values.items() if value is not None}


def _headline_loss(report: Report) -> float | None:
    return report.scores.means.get("loss") if report.scores else report.validation_loss


def _no_quorum(title: str, absences: Mapping[str, Absence], needed: int, members: int) -> str:
    causes = "".join(f"\n  {site}: {absence.reason}" for site, absence in sorted(absences.items()))
    remedy = "Finished rounds are saved. Fix the cause or lower federation.quorum, and resume."
    if needed == 1:
        remedy = remedy.replace(" or lower federation.quorum", "")
    if any(absence.state == "late" for absence in absences.values()):
        remedy += " For slow sites, raise federation.deadline_seconds."
    elif all(absence.reason.startswith(Failure.DIVERGED) for absence in absences.values()):
        remedy = "A resumed job would diverge again."
    elif all(absence.reason.startswith(Failure.OVER_CAP) for absence in absences.values()):
        remedy = (
            "Nothing resets a ledger. Start a job with a lower privacy.epsilon, or lower "
            "federation.quorum to go on without such sites."
        )
    need = f"the job needs {needed} of its {members} sites, and has lost too many"
    return f"{title}: {need}.{causes}\n{remedy}"
