"""FedAvg (McMahan et al., 2017) for LoRA adapters, under any merging rule."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from fedloom.messages import Reply
from fedloom.tensors import Snapshot, Tensors, TensorView
from strategies.base import NO_UPDATE, Order, RoundResult, RoundStrategy, check_is_due
from strategies.merger import Merger


class LoraFedAvg(RoundStrategy):
    """Every site trains from the global adapter, and their uploads are merged into the next."""

    def __init__(
        self, merger: Merger | None = None, model: Tensors | None = None, check_every: int = 1
    ) -> None:
        super().__init__(model)
        self.merger = merger or Merger()
        self._check_every = check_every

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        check = check_is_due(round_number, self._check_every)
        return self.training_orders(dict.fromkeys(sites, self.model), check)

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        self.merger.note(replies)
        return self.merge(self.adapters_in(replies))

    def training_orders(self, models: Mapping[str, Tensors], check: bool) -> dict[str, Order]:
        """For each site and its model. Sites that are asked the same share one order."""
        merger, orders, distinct = self.merger, {}, dict[object, Order]()
        for site, model in models.items():
            kind = id(model), merger.kind_of(site)
            if kind not in distinct:
                offer, expected = merger.offer(model, site), merger.expected_upload(model, site)
                distinct[kind] = Order(
                    "train", offer, {"check": check}, expected, weighting=merger.weighting
                )
            orders[site] = distinct[kind]
        return orders

    def adapters_in(self, replies: Mapping[str, Reply]) -> dict[str, TensorView]:
        uploads = {site: reply.tensors for site, reply in replies.items() if reply.tensors}
        return {site: self.merger.complete(self.model, site, one) for site, one in uploads.items()}

    def merge(self, adapters: Mapping[str, TensorView]) -> RoundResult:
        """Makes the next global adapter of the sites' own."""
        weights = self.merger.weights(list(adapters))
        if not weights:
            return NO_UPDATE
        merged = self.merger.merge(self.model, adapters, weights)
        self.model = merged.adapter
        return RoundResult(weights=weights, merge_error=merged.error)

    def save(self) -> Snapshot:
        return Snapshot({"merger": asdict(self.merger)}, {"model": self.model})

    def restore(self, snapshot: Snapshot) -> None:
        self.merger = Merger(**snapshot.values["merger"])
        self.model = snapshot.tensors["model"]
