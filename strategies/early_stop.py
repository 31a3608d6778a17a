"""Global early stopping, LDES's baseline: one patience, on the sites' mean validation loss."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean

from fedloom.messages import Reply, Report
from fedloom.methods.patience import Patience
from fedloom.tensors import Snapshot, Tensors
from strategies.base import Order, RoundResult, RoundStrategy


class EarlyStop(RoundStrategy):
    """Stops another strategy, and remembers the global model of its best check."""

    def __init__(
        self,
        inner: RoundStrategy,
        patience: Patience,
        watched: Callable[[Report], float | None] = lambda report: report.validation_loss,
    ) -> None:
        super().__init__(inner.model)
        self._watched = watched
        self._inner = inner
        self._patience = patience
        self._best = Snapshot()  # the other strategy, as it was at the best check
        self._best_losses: dict[str, float] = {}  # by site, at the best check

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        self._inner.model = self.model
        return self._inner.plan(round_number, sites)

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        self._patience = self._patience_after(self._losses(replies), checked_round=round_number - 1)
        if self._patience.best_round == round_number - 1:
            self._best, self._best_losses = self._inner.save(), self._losses(replies)
        if self._patience.exhausted:
            self.finished = True
            return RoundResult(trained=False)
        result = self._inner.apply(round_number, replies)
        self.model = self._inner.model
        return result

    def result(self, last_round: int, last_checks: Mapping[str, Reply]) -> Tensors:
        """The best global model. Changes no state, so more rounds may follow."""
        is_last = self.best_round(last_round, last_checks) in (None, last_round)
        return self.model if is_last else self._best.tensors["model"]

    def best_round(self, last_round: int, last_checks: Mapping[str, Reply]) -> int | None:
        return self._patience_after(self._losses(last_checks), last_round).best_round

    @property
    def has_checks(self) -> bool:
        return self._patience.best_round is not None

    def rewind(self) -> None:
        """Puts the other strategy back to its best check."""
        self._inner.restore(self._best)

    def _losses(self, replies: Mapping[str, Reply]) -> dict[str, float]:
        reported = {site: self._watched(reply.report) for site, reply in replies.items()}
        return {site: loss for site, loss in reported.items() if loss is not None}

    def _patience_after(self, losses: dict[str, float], checked_round: int) -> Patience:
        patience = self._patience
        if patience.best_loss is None:
            return patience.after(fmean(losses.values()), checked_round) if losses else patience
        # Only sites in both checks count, or a hard site's absence would pass for progress.
        changes = [
            losses[site] - best for site, best in self._best_losses.items() if site in losses
        ]
        if not changes:
            return patience
        return patience.after(patience.best_loss + fmean(changes), checked_round)

    def save(self) -> Snapshot:
        own = Snapshot({"patience": asdict(self._patience), "best_losses": self._best_losses})
        return own.holding("inner", self._inner.save()).holding("best", self._best)

    def restore(self, snapshot: Snapshot) -> None:
        self._inner.restore(snapshot.part("inner"))
        self.model = self._inner.model
        self._patience = Patience(**snapshot.values["patience"])
        self._best = snapshot.part("best")
        self._best_losses = snapshot.values["best_losses"]
        self.finished = self._patience.exhausted
