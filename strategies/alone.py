"""Training without sharing: the coordinator only hands out the start and keeps time."""

from collections.abc import Mapping, Sequence

from fedloom.messages import Options, Reply
from fedloom.tensors import Snapshot, Tensors
from fedloom.tensors.lora import at_rank
from strategies.base import Order, RoundResult, RoundStrategy, check_is_due


class Alone(RoundStrategy):
    """Each site trains its own model until its patience runs out. No weights come back.

    A site that `stands_for` several takes that many times the steps and validation rows.
    """

    shares_nothing = True

    def __init__(
        self,
        start: Tensors,
        check_every: int,
        site_ranks: Mapping[str, int],
        stands_for: int = 1,
        prefix: str = "",
    ) -> None:
        super().__init__(start)
        self._prefix = prefix  # of the actions
        self.options: Options = {"stands_for": stands_for}
        self._check_every = check_every
        self._site_ranks = site_ranks
        self._started: set[str] = set()
        self._stopped: set[str] = set()

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        # A start that earlier rounds have trained may well stay the best, so it is checked too.
        is_opening = round_number > 1 and not (self._started or self._stopped)
        check = is_opening or check_is_due(round_number, self._check_every)
        return {
            site: Order(
                f"{self._prefix}train", self._start_for(site), {"check": check, **self.options}
            )
            for site in sites
            if site not in self._stopped
        }

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        states = {site: reply.report.state for site, reply in replies.items()}
        self._started |= {site for site, state in states.items() if state == "done"}
        self._stopped |= {site for site, state in states.items() if state == "paused"}
        self.finished = bool(self._stopped) and self._started <= self._stopped
        return RoundResult(trained=not self.finished)

    def closing_checks(self, sites: Sequence[str]) -> dict[str, Order]:
        running = [site for site in sites if site not in self._stopped]
        return {
            site: Order(f"{self._prefix}check", self._start_for(site), {**self.options})
            for site in running
        }

    def keep_best(
        self, sites: Sequence[str], last_round: int, last_checks: Mapping[str, Reply]
    ) -> dict[str, Order]:
        """Has each site keep the weights of its best check, the closing one included."""
        improved = {s for s, reply in last_checks.items() if reply.report.best_round == last_round}
        return {
            s: Order(f"{self._prefix}keep", self._start_for(s), {"latest": s in improved})
            for s in sites
        }

    def _start_for(self, site: str) -> Tensors:
        """The starting weights, or nothing if the site already has its own."""
        if site in self._started:
            return {}
        rank = self._site_ranks.get(site)
        return self.model if rank is None else at_rank(self.model, rank)

    def save(self) -> Snapshot:
        started, stopped = sorted(self._started), sorted(self._stopped)
        return Snapshot({"started": started, "stopped": stopped, "finished": self.finished})

    def restore(self, snapshot: Snapshot) -> None:
        self._started = set(snapshot.values["started"])
        self._stopped = set(snapshot.values["stopped"])
        self.finished = snapshot.values["finished"]
