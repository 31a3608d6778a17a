"""One model for each cluster of sites, with the clusters found afresh in every round."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import NamedTuple

from fedloom.messages import Reply
from fedloom.recipe.seeds import derive_seed
from fedloom.tensors import Snapshot, Tensors, TensorView
from strategies.base import NO_UPDATE, Order, RoundResult, check_is_due
from strategies.clustering import as_directions, cluster, inner_products
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger


@dataclass(frozen=True)
class Grouping:
    """How uploads are compared."""

    names: Collection[str]  # the tensors that count
    by_direction: bool  # so that it matters how a site moved, and not how far
    clusters: int | None  # None: as many as the uploads show
    seed: int

    def clusters_of(
        self, uploads: Sequence[TensorView], round_number: int, absent: int
    ) -> list[int]:
        count = self.clusters and max(1, self.clusters - absent)
        if count == 1:
            return [0] * len(uploads)
        products = inner_products(uploads, self.names)
        products = as_directions(products) if self.by_direction else products
        return cluster(products, count, derive_seed(self.seed, "clusters", round_number))


class _Regrouping(NamedTuple):
    members: dict[str, int]  # the new cluster of each site that uploaded
    moves: dict[int, int]  # from old cluster to new, for the other sites
    kept: list[int]  # the old models that serve the new clusters without an upload


class Clustered(LoraFedAvg):
    """Each site trains its cluster's model. A cluster's next model is the mean of its members'."""

    def __init__(
        self, merger: Merger, start: Tensors, check_every: int = 1, *, grouping: Grouping
    ) -> None:
        super().__init__(merger, start, check_every)
        self.models = [start]
        self._grouping = grouping
        self._members: dict[str, int] = {}
        self._largest = 0

    def cluster_of(self, site: str) -> int:
        """A site that has not been heard yet goes with the largest."""
        return self._members.get(site, self._largest)

    def model_for(self, site: str) -> Tensors:
        return self.models[self.cluster_of(site)]

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        check = bool(self._members) and check_is_due(round_number, self._check_every)
        return self.training_orders({site: self.model_for(site) for site in sites}, check)

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        merger = self.merger
        merger.note(replies)
        heard = merger.weights([site for site, reply in replies.items() if reply.tensors])
        if not heard:
            return NO_UPDATE
        uploads = {s: merger.complete(self.model_for(s), s, replies[s].tensors) for s in heard}
        regroup = self._with_old_models if self.drawn_from else self._afresh
        members, moves, kept = regroup(uploads, round_number)
        shares = [
            merger.weights([site for site in members if members[site] == number])
            for number in range(max(members.values()) + 1)
        ]
        merged = [merger.merge(self.model, uploads, own).adapter for own in shares]
        self.models = merged + [self.models[number] for number in kept]
        followers = {site: moves[old] for site, old in self._members.items() if site not in members}
        self._settle(followers | members)
        return RoundResult(weights={site: w for own in shares for site, w in own.items()})

    def _afresh(self, uploads: Mapping[str, TensorView], round_number: int) -> _Regrouping:
        """A site that missed the round goes where most of its old cluster went."""
        # A cluster of which no site was heard keeps its model, and its place among the clusters.
        silent = sorted({*self._members.values()} - {self._members.get(site) for site in uploads})
        found = self._grouping.clusters_of(list(uploads.values()), round_number, len(silent))
        members, went = dict(zip(uploads, found, strict=True)), defaultdict(list)
        for site in members.keys() & self._members.keys():
            went[self._members[site]].append(members[site])
        moves = {old: _commonest(numbers) for old, numbers in went.items()}
        moves |= {old: number for number, old in enumerate(silent, max(found) + 1)}
        return _Regrouping(members, moves, silent)

    def _with_old_models(self, uploads: Mapping[str, TensorView], round_number: int) -> _Regrouping:
        """For a sample of the sites. Each old model stands for its members that were not chosen.

        So a newcomer can join a cluster of which no other site was drawn.
        """
        standing = sorted({old for site, old in self._members.items() if site not in uploads})
        points = [*uploads.values(), *(self.models[old] for old in standing)]
        found = self._grouping.clusters_of(points, round_number, absent=0)
        members = dict(zip(uploads, found, strict=False))
        moves = dict(zip(standing, found[len(uploads) :], strict=True))
        # Clusters are numbered in order of appearance, so those without an upload come last.
        without_upload = range(max(members.values()) + 1, max(found) + 1)
        kept = [next(old for old in standing if moves[old] == new) for new in without_upload]
        return _Regrouping(members, moves, kept)

    def _settle(self, members: dict[str, int]) -> None:
        self._members, self._largest = members, _commonest(list(members.values()))

    def save(self) -> Snapshot:
        values = {"merger": asdict(self.merger), "members": dict(sorted(self._members.items()))}
        return Snapshot(values, {str(number): model for number, model in enumerate(self.models)})

    def restore(self, snapshot: Snapshot) -> None:
        self.merger = Merger(**snapshot.values["merger"])
        self._settle(dict(snapshot.values["members"]))
        count = max(self._members.values(), default=0) + 1
        self.models = [snapshot.tensors[str(number)] for number in range(count)]


def _commonest(numbers: Sequence[int]) -> int:
    counts = Counter(numbers)
    return min(counts, key=lambda number: (-counts[number], number), default=0)
