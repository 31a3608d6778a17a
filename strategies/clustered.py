"""One model for each cluster of sites, with the clusters found afresh in every round."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass

from fedloom.messages import Reply
from fedloom.seeds import derive_seed
from fedloom.tensors import Snapshot, Tensors
from strategies.base import NO_UPDATE, Order, RoundResult, RoundStrategy, check_is_due
from strategies.clustering import as_directions, cluster, inner_products
from strategies.fedavg import training_order
from strategies.merger import Merger


@dataclass(frozen=True)
class Grouping:
    """How uploads are compared."""

    names: Collection[str]  # the tensors that count
    by_direction: bool  # so that it matters how a site moved, and not how far
    clusters: int | None  # None: as many as the uploads show
    seed: int

    def clusters_of(self, uploads: Sequence[Tensors], round_number: int, absent: int) -> list[int]:
        count = self.clusters and max(1, self.clusters - absent)
        if count == 1:
            return [0] * len(uploads)
        products = inner_products(uploads, self.names)
        products = as_directions(products) if self.by_direction else products
        return cluster(products, count, derive_seed(self.seed, "clusters", round_number))


class Clustered(RoundStrategy):
    """Each site trains its cluster's model. A cluster's next model is the mean of its members'."""

    def __init__(
        self, merger: Merger, start: Tensors, grouping: Grouping, check_every: int
    ) -> None:
        super().__init__(start)
        self.models = [start]
        self._merger = merger
        self._grouping = grouping
        self._check_every = check_every
        self._members: dict[str, int] = {}

    def cluster_of(self, site: str) -> int:
        """A site that has not been heard yet goes with the largest."""
        return self._members.get(site, _commonest(list(self._members.values())))

    def model_for(self, site: str) -> Tensors:
        return self.models[self.cluster_of(site)]

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        check = bool(self._members) and check_is_due(round_number, self._check_every)
        return {s: training_order(self._merger, self.model_for(s), s, check) for s in sites}

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        merger = self._merger
        merger.note(replies)
        heard = merger.weights([site for site, reply in replies.items() if reply.tensors])
        if not heard:
            return NO_UPDATE
        uploads = {s: merger.complete(self.model_for(s), s, replies[s].tensors) for s in heard}
        # A cluster of which no site was heard keeps its model, and its place among the clusters.
        silent = sorted({*self._members.values()} - {self._members.get(site) for site in heard})
        found = self._grouping.clusters_of(list(uploads.values()), round_number, len(silent))
        members = dict(zip(uploads, found, strict=True))
        shares = [
            merger.weights([site for site in members if members[site] == number])
            for number in range(max(found) + 1)
        ]
        merged = [merger.merge(self.model, uploads, own).adapter for own in shares]
        self.models = merged + [self.models[number] for number in silent]
        self._members = self._followers(members, silent) | members
        return RoundResult(weights={site: w for own in shares for site, w in own.items()})

    def _followers(self, members: Mapping[str, int], silent: Sequence[int]) -> dict[str, int]:
        """A site that missed the round goes where most of its old cluster went."""
        old, first_free = self._members, max(members.values()) + 1
        return {
            site: first_free + silent.index(old[site])
            if old[site] in silent
            else _commonest([members[s] for s in members if old.get(s) == old[site]])
            for site in old.keys() - members.keys()
        }

    def save(self) -> Snapshot:
        values = {"merger": asdict(self._merger), "members": dict(sorted(self._members.items()))}
        return Snapshot(values, {str(number): model for number, model in enumerate(self.models)})

    def restore(self, snapshot: Snapshot) -> None:
        self._merger = Merger(**snapshot.values["merger"])
        self._members = dict(snapshot.values["members"])
        count = max(self._members.values(), default=0) + 1
        self.models = [snapshot.tensors[str(number)] for number in range(count)]


def _commonest(numbers: Sequence[int]) -> int:
    counts = Counter(numbers)
    return min(counts, key=lambda number: (-counts[number], number), default=0)
