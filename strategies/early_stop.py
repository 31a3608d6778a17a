"""Global early stopping, LDES's baseline: one patience, on the sites' mean validation loss."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from statistics import fmean

from fedloom.messages import Reply
from fedloom.patience import Patience
from fedloom.tensors import Snapshot, Tensors
from strategies.base import Order, RoundResult, RoundStrategy


class EarlyStop(RoundStrategy):
    """Stops another strategy, and remembers the global model of its best check."""

    def __init__(self, inner: RoundStrategy, patience: Patience) -> None:
        super().__init__(inner.model)
        self._inner = inner
        self._patience = patience
        self._best: Tensors = {}

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        self._inner.model = self.model
        return self._inner.plan(round_number, sites)

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        self._patience, self._best = self._judge(replies, checked_round=round_number - 1)
        if self._patience.exhausted:
            self.finished = True
            return RoundResult(trained=False)
        result = self._inner.apply(round_number, replies)
        self.model = self._inner.model
        return result

    def result(self, last_round: int, last_checks: Mapping[str, Reply]) -> Tensors:
        """The best global model. Changes no state, so more rounds may follow."""
        _, best = self._judge(last_checks, last_round)
        return best or self.model

    def _judge(self, replies: Mapping[str, Reply], checked_round: int) -> tuple[Patience, Tensors]:
        reported = (reply.report.validation_loss for reply in replies.values())
        losses = [loss for loss in reported if loss is not None]
        if not losses:
            return self._patience, self._best
        patience = self._patience.after(fmean(losses), checked_round)
        return patience, self.model if patience.best_round == checked_round else self._best

    def save(self) -> Snapshot:
        inner = self._inner.save()
        values = {"inner": inner.values, "patience": asdict(self._patience)}
        return Snapshot(values, inner.tensors | {"early-stop/best": self._best})

    def restore(self, snapshot: Snapshot) -> None:
        self._inner.restore(Snapshot(snapshot.values["inner"], snapshot.tensors))
        self.model = self._inner.model
        self._patience = Patience(**snapshot.values["patience"])
        self._best = snapshot.tensors["early-stop/best"]
        self.finished = self._patience.exhausted
