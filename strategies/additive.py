"""FedCAM (Ma et al., 2023): a global model and a cluster's model, trained in the same rounds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fedloom.catalog import CLUSTER
from fedloom.messages import Reply
from fedloom.tensors import Snapshot, Tensors, prefixed, under, without
from strategies.base import Order, RoundResult, RoundStrategy
from strategies.clustered import Clustered
from strategies.fedavg import LoraFedAvg


class Additive(RoundStrategy):
    def __init__(self, shared: LoraFedAvg, clustered: Clustered) -> None:
        super().__init__(shared.model)
        self._shared = shared
        self._clustered = clustered

    def model_for(self, site: str) -> Tensors:
        return self._shared.model | prefixed(CLUSTER, self._clustered.model_for(site))

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        return {
            site: replace(
                order,
                tensors=self.model_for(site),
                expected=order.expected | prefixed(CLUSTER, order.expected),
            )
            for site, order in self._shared.plan(round_number, sites).items()
        }

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        def parts(take: Callable[[str, Tensors], Tensors]) -> dict[str, Reply]:
            return {
                site: replace(r, tensors=take(CLUSTER, r.tensors)) for site, r in replies.items()
            }

        self._clustered.apply(round_number, parts(under))
        return self._shared.apply(round_number, parts(without))

    def save(self) -> Snapshot:
        return self._shared.save().holding("clustered", self._clustered.save())

    def restore(self, snapshot: Snapshot) -> None:
        self._shared.restore(snapshot)
        self._clustered.restore(snapshot.part("clustered"))
