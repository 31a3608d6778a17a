"""SCAFFOLD (Karimireddy et al., 2020): FedAvg, and the mean of the sites' control variates."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from fedloom.messages import Reply
from fedloom.tensors import Snapshot, Tensors, is_statistic, layout_of, prefixed
from fedloom.tensors.rounding import CONTROL
from strategies.base import Order, RoundResult
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger
from strategies.upload_store import split


class Scaffold(LoraFedAvg):
    """The mean weighs sites as the model's does, or the corrections would not cancel out in it.

    Where sites are sampled it is the mean over all of them, with zero for one that has not trained
    yet. That is the paper's c + |S| / N * (the mean change of the chosen sites' variates).
    """

    def __init__(self, merger: Merger, model: Tensors, check_every: int = 1) -> None:
        super().__init__(merger, model, check_every)
        uploaded = merger.expected_upload(model, site="")
        self._total = {
            n: torch.zeros(shape) for n, (shape, _) in uploaded.items() if not is_statistic(n)
        }
        self._weights: dict[str, float] = {}  # with which each site's variate is in the total

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        weight = sum(self._weights.values()) or 1.0
        if self.drawn_from and self._weights:  # those not heard yet count as of average size
            weight *= len(self.drawn_from) / len(self._weights)
        control = prefixed(CONTROL, {name: total / weight for name, total in self._total.items()})
        orders = super().plan(round_number, sites)
        return {
            site: replace(
                order, tensors=order.tensors | control, expected=order.expected | layout_of(control)
            )
            for site, order in orders.items()
        }

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        parts = {site: split(CONTROL, reply.tensors) for site, reply in replies.items()}
        weights = {site: Reply(replies[site].report, own) for site, (own, _) in parts.items()}
        result = super().apply(round_number, weights)
        for site in result.weights:
            size = self.merger.sizes[site] if self.merger.weighting == "size" else 1
            weight, change = self._weights.setdefault(site, size), parts[site][1]
            self._total = {n: total + weight * change[n] for n, total in self._total.items()}
        for site, reply in replies.items():
            if reply.report.state == "abstained":
                self._weights.setdefault(site, 0)
        return result

    def save(self) -> Snapshot:
        inner = super().save()
        values = inner.values | {"weights": dict(self._weights)}
        return Snapshot(values, inner.tensors | {"control": self._total})

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._weights, self._total = snapshot.values["weights"], snapshot.tensors["control"]
