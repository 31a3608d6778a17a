"""FedAvg with momentum at the coordinator (Hsu et al., 2019)."""

from collections.abc import Mapping
from dataclasses import replace

from fedloom.tensors import Snapshot, Tensors, TensorView, is_statistic
from strategies.base import RoundResult
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger


class WithMomentum(LoraFedAvg):
    """Adds a share of the last round's move to the sites' mean.

    Sites that differ pull against each other, so their mean moves little. Longer steps would make
    each drift further, while momentum adds up what they agree on. LoRA factors need a fixed basis.
    """

    def __init__(
        self, merger: Merger, start: Tensors, check_every: int, *, momentum: float
    ) -> None:
        super().__init__(merger, start, check_every)
        self._momentum = momentum
        self._move: Tensors = {}

    def merge(self, adapters: Mapping[str, TensorView]) -> RoundResult:
        before, result = self.model, super().merge(adapters)
        if self._momentum and result.weights:
            self.model = self.model | {
                name: self.model[name] + self._momentum * move for name, move in self._move.items()
            }
            # Moved on, a running variance could turn negative.
            self._move = {n: t - before[n] for n, t in self.model.items() if not is_statistic(n)}
        return result

    def save(self) -> Snapshot:
        saved = super().save()
        return (
            replace(saved, tensors={**saved.tensors, "move": self._move}) if self._move else saved
        )

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._move = snapshot.tensors.get("move", {})
