"""LDES, local dynamic early stopping (arXiv 2603.24242): the coordinator's half.

Each site checks the new global adapter on its own validation rows, and pauses or resumes by
itself. A paused site keeps its weight in the average, and stands in it with the adapter of its
best check. The job ends when all sites are paused, and its result is the mean of their bests.

Departure: a paused site sends the round of its best check instead of the adapter, which the
coordinator has kept, and between checks it is not contacted at all.

Where sites are sampled, a round averages the chosen ones alone, paused or not. Counting every
paused site in every round would outweigh those that train.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import asdict
from typing import Literal

from fedloom.messages import Reply
from fedloom.tensors import Snapshot, Tensors, prefixed, under
from strategies.base import NO_UPDATE, Order, RoundResult, check_is_due
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger

_BEST, _LATEST = "best/", "latest/"


class Ldes(LoraFedAvg):
    """With `best="local"`, a site's best is what it contributed to the best global adapter."""

    def __init__(
        self,
        merger: Merger | None = None,
        model: Tensors | None = None,
        check_every: int = 1,
        best: Literal["global", "local"] = "global",
    ) -> None:
        super().__init__(merger or Merger(weighting="equal"), model, check_every)
        self._keeps_uploads = best == "local"
        self._active: set[str] = set()  # as last heard, so a missed round is not a pause
        self._paused: set[str] = set()
        self._unjudged: set[str] = set()  # without validation rows: they go on while others do
        self._best: dict[str, Tensors] = {}
        self._latest: dict[str, Tensors] = {}  # each site's last contribution, if kept
        self._ever_chosen: set[str] = set()  # these two only where sites are sampled
        self._chosen: set[str] | None = None

    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        check = check_is_due(round_number, self._check_every)
        asked = [site for site in sites if check or site not in self._paused]
        self._chosen = set(sites) if self.drawn_from else None
        return super().plan(round_number, asked)

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        self.merger.note(replies)
        if check_is_due(round_number, self._check_every):
            self._best = self._bests_after(replies, checked_round=round_number - 1)
            self._unjudged |= {s for s, r in replies.items() if r.report.best_round is None}
        pausing = {site for site, reply in replies.items() if reply.report.state == "paused"}
        self._paused = (self._paused - replies.keys()) | (pausing & self._best.keys())
        uploads = self.adapters_in(replies)
        self._active = (self._active - replies.keys()) | uploads.keys()
        self._ever_chosen |= self._chosen or set()
        all_had_a_turn = len(self._ever_chosen) >= len(self.drawn_from)
        self.finished = bool(self._paused) and self._active <= self._unjudged and all_had_a_turn
        if self.finished:
            return RoundResult(trained=False)

        standing = self._paused if self._chosen is None else self._paused & self._chosen
        if standing == self._chosen:
            return RoundResult()  # the draw fell on paused sites alone
        adapters = uploads | {site: self._best[site] for site in standing}
        result = self.merge(adapters) if uploads else NO_UPDATE
        if self._keeps_uploads and result.weights:
            self._latest |= {site: dict(adapter) for site, adapter in adapters.items()}
        return result

    def result(self, last_round: int, last_checks: Mapping[str, Reply]) -> Tensors:
        """The mean of the sites' best adapters. Changes no state, so more rounds may follow."""
        merger = deepcopy(self.merger)
        merger.note(last_checks)
        bests = dict.fromkeys(self._unjudged & self._active, self.model)
        bests |= self._bests_after(last_checks, last_round)
        weights = merger.weights(list(bests))
        return merger.merge(self.model, bests, weights).adapter if weights else self.model

    def _bests_after(self, replies: Mapping[str, Reply], checked_round: int) -> dict[str, Tensors]:
        improved = [s for s, reply in replies.items() if reply.report.best_round == checked_round]
        return self._best | {site: self._latest.get(site, self.model) for site in improved}

    def save(self) -> Snapshot:
        return Snapshot(
            {
                "merger": asdict(self.merger),
                "active": sorted(self._active),
                "paused": sorted(self._paused),
                "unjudged": sorted(self._unjudged),
                "ever_chosen": sorted(self._ever_chosen),
                "finished": self.finished,
            },
            {"model": self.model} | prefixed(_BEST, self._best) | prefixed(_LATEST, self._latest),
        )

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        self._active = set(snapshot.values["active"])
        self._paused = set(snapshot.values["paused"])
        self._unjudged = set(snapshot.values["unjudged"])
        self._ever_chosen = set(snapshot.values.get("ever_chosen", ()))
        self.finished = snapshot.values["finished"]
        self._best = under(_BEST, snapshot.tensors)
        self._latest = under(_LATEST, snapshot.tensors)
