"""SCAFFOLD (Karimireddy et al., 2020): FedAvg, and the mean of the sites' control variates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fedloom.messages import Reply
from fedloom.recipe.catalog import CONTROL
from fedloom.tensors import Snapshot, TensorView, is_statistic, layout_of, prefixed
from strategies.base import Order, RoundResult, RoundStrategy
from strategies.fedavg import LoraFedAvg
from strategies.upload_store import split


class Scaffold(RoundStrategy):
    """The mean weighs sites as the model's does, or the corrections would not cancel out in it.

    Where sites are sampled it is the mean over all of them, with zero for one that has not trained
    yet. That is the paper's c + |S| / N * (the mean change of the chosen sites' variates).
    """

    def __init__(self, fedavg: LoraFedAvg) -> None:
        super().__init__(fedavg.model)
        self._fedavg = fedavg
        uploaded = fedavg.merger.expected_upload(self.model, site="")
        self._total = {
            n: torch.zeros(shape) for n, (shape, _) in uploaded.items() if not is_statistic(n)
        }
        self._weights: dict[str, float] = {}  # with which each site's variate is in the total

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        weight = sum(self._weights.values()) or 1.0
        if self.drawn_from and self._weights:  # those not heard yet count as of average size
            weight *= len(self.drawn_from) / len(self._weights)
        control = prefixed(CONTROL, {name: total / weight for name, total in self._total.items()})
        return {
            site: replace(
                order, tensors=order.tensors | control, expected=order.expected | layout_of(control)
            )
            for site, order in self._fedavg.plan(round_number, sites).items()
        }

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        parts = {site: split(CONTROL, reply.tensors) for site, reply in replies.items()}
        weights = {site: Reply(replies[site].report, own) for site, (own, _) in parts.items()}
        result = self._fedavg.apply(round_number, weights)
        self.model, merger = self._fedavg.model, self._fedavg.merger
        for site in result.weights:
            size = merger.sizes[site] if merger.weighting == "size" else 1
            self._add(parts[site][1], self._weights.setdefault(site, size))
        for site, reply in replies.items():
            if reply.report.state == "abstained":
                self._weights.setdefault(site, 0)
        return result

    def _add(self, change: TensorView, weight: float) -> None:
        self._total = {name: total + weight * change[name] for name, total in self._total.items()}

    def save(self) -> Snapshot:
        inner = self._fedavg.save()
        values = inner.values | {"weights": dict(self._weights)}
        return Snapshot(values, inner.tensors | {"control": self._total})

    def restore(self, snapshot: Snapshot) -> None:
        self._fedavg.restore(snapshot)
        self.model = self._fedavg.model
        self._weights, self._total = snapshot.values["weights"], snapshot.tensors["control"]
