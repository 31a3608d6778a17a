"""FedCAM (Ma et al., 2023): a global model and a cluster's model, trained in the same rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fedloom.messages import Reply
from fedloom.methods.personalised import CLUSTER
from fedloom.tensors import Snapshot, Tensors, prefixed
from strategies.base import Order, RoundResult, RoundStrategy
from strategies.clustered import Clustered
from strategies.fedavg import LoraFedAvg
from strategies.upload_store import split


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
        shared, clustered = {}, {}
        for site, reply in replies.items():
            common, own = split(CLUSTER, reply.tensors)
            shared[site], clustered[site] = Reply(reply.report, common), Reply(reply.report, own)
        self._clustered.drawn_from = self.drawn_from
        self._clustered.apply(round_number, clustered)
        return self._shared.apply(round_number, shared)

    def save(self) -> Snapshot:
        return self._shared.save().holding("clustered", self._clustered.save())

    def restore(self, snapshot: Snapshot) -> None:
        self._shared.restore(snapshot)
        self._clustered.restore(snapshot.part("clustered"))
