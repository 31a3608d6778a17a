"""FeMAM's cluster levels from coarse to fine: the tiers are found once, and each gets a level."""

from collections.abc import Collection, Mapping, Sequence

import torch

from fedloom.messages import Reply
from fedloom.tensors import Snapshot, Tensors
from strategies.base import NO_UPDATE, Order, RoundResult, RoundStrategy
from strategies.clustering import as_directions, inner_products, nested_clusters
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger
from strategies.momentum import WithMomentum


class FirstLevel(WithMomentum):
    """FedAvg, which notes in what directions the sites pull the tensors `names`."""

    def __init__(
        self,
        merger: Merger,
        start: Tensors,
        check_every: int,
        *,
        names: Collection[str],
        momentum: float,
    ) -> None:
        super().__init__(merger, start, check_every, momentum=momentum)
        self._names = names
        self._sites: list[str] = []
        self._likeness = torch.zeros(0, 0).double()

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        adapters = self.adapters_in(replies)
        sites = sorted(adapters)
        if sites and len(sites) >= len(self._sites):  # of the rounds in which the most were heard
            products = inner_products([*map(adapters.__getitem__, sites), self.model], self._names)
            moves = products - products[-1] - products[:, -1:] + products[-1, -1]
            # Adding up evens out noise. The early rounds show most of what sites have in common.
            earlier = self._likeness if sites == self._sites else 0
            self._likeness = earlier + as_directions(moves[:-1, :-1]) / round_number
            self._sites = sites
        return super().apply(round_number, replies)

    def tiers(self, most: int, count: int | None) -> list[dict[str, int]]:
        """Each site's cluster in each tier, from the coarsest on."""
        found = nested_clusters(self._likeness, most, count) if self._sites and most > 0 else []
        return [dict(zip(self._sites, tier, strict=True)) for tier in found]

    def save(self) -> Snapshot:
        own = Snapshot({"sites": self._sites}, {"pulls": {"likeness": self._likeness}})
        return super().save().holding("tiers", own)

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        own = snapshot.part("tiers")
        self._sites, self._likeness = own.values["sites"], own.tensors["pulls"]["likeness"]


class InClusters(RoundStrategy):
    """FedAvg within each of some fixed clusters. A site that is in none goes with the largest."""

    def __init__(self, members: Mapping[str, int], each: Sequence[LoraFedAvg]) -> None:
        super().__init__()
        self._members, self._each = members, each
        self._largest = max(range(len(each)), key=list(members.values()).count)

    @property
    def models(self) -> list[Tensors]:
        return [one.model for one in self._each]

    def cluster_of(self, site: str) -> int:
        return self._members.get(site, self._largest)

    def model_for(self, site: str) -> Tensors:
        return self._each[self.cluster_of(site)].model

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        orders: dict[str, Order] = {}
        for number, one in enumerate(self._each):
            orders |= one.plan(round_number, [s for s in sites if self.cluster_of(s) == number])
        return orders

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        weights: dict[str, float] = {}
        for number, one in enumerate(self._each):
            own = {site: r for site, r in replies.items() if self.cluster_of(site) == number}
            weights |= one.apply(round_number, own).weights
        return RoundResult(weights=weights) if weights else NO_UPDATE

    def save(self) -> Snapshot:
        whole = Snapshot()
        for number, one in enumerate(self._each):
            whole = whole.holding(str(number), one.save())
        return whole

    def restore(self, snapshot: Snapshot) -> None:
        for number, one in enumerate(self._each):
            one.restore(snapshot.part(str(number)))
