"""Flower's own strategies, for their aggregation alone.

Our loop chooses the sites, since their sampling is unseeded and waits for ever. Their moments,
which they keep in memory only, are saved with the round.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from flwr.app import MetricRecord, RecordDict
from flwr.serverapp import strategy as flower

from fedloom.errors import JobError
from fedloom.messages import Reply
from fedloom.messages.wire import from_array_record, to_array_record
from fedloom.tensors import Snapshot, Tensors, TensorView, find_defect, is_statistic, layout_of
from strategies.base import NO_UPDATE, RoundResult
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger
from strategies.merging import weighted_mean
from strategies.upload_store import stretch

_MOMENTS = ("m_t", "v_t")
_VALUES_AT_ONCE = 2**23


@dataclass(frozen=True)
class _Upload:
    """As much of a `Message` as aggregation reads. A real one can be made only inside a run."""

    content: RecordDict

    def has_error(self) -> bool:
        return False


class FlowersOwn(LoraFedAvg):
    def __init__(
        self, merger: Merger, model: Tensors, check_every: int = 1, *, rule: flower.Strategy
    ) -> None:
        super().__init__(merger, model, check_every)
        self._flower: Any = rule
        self._has_moments = isinstance(self._flower, flower.FedAdam | flower.FedYogi)

    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        self.merger.note(replies)
        weights = self.merger.weights([site for site, reply in replies.items() if reply.tensors])
        if not weights:
            return NO_UPDATE
        uploads = [replies[site].tensors for site in weights]
        if self._has_moments:
            merged = self._step(round_number, weighted_mean(uploads, list(weights.values())))
        elif isinstance(self._flower, flower.Krum):  # it compares whole uploads with each other
            merged = self._aggregate(round_number, map(dict, uploads))
        else:
            merged = self._by_coordinate(round_number, uploads)
        model = self.model | merged
        if defect := find_defect(model, layout_of(self.model)):
            raise JobError(f"The updates are too large to merge: {defect}.")
        self.model = model
        return RoundResult(weights=weights if self._has_moments else {})

    def _step(self, round_number: int, mean: Tensors) -> Tensors:
        """All that an optimiser takes from the uploads is their mean."""
        # Its step could make a running variance negative, so those are only averaged.
        stepped = {name: tensor for name, tensor in mean.items() if not is_statistic(name)}
        self._flower.current_arrays = {name: self.model[name].numpy() for name in stepped}
        return mean | self._aggregate(round_number, [stepped])

    def _by_coordinate(self, round_number: int, uploads: Sequence[TensorView]) -> Tensors:
        """A median or trimmed mean, over as many coordinates at a time as memory allows."""
        merged = {name: torch.empty(self.model[name].shape) for name in uploads[0]}
        for ranges in _batches(merged, max(1, _VALUES_AT_ONCE // len(uploads))):
            parts = ({n: stretch(one, n, *span) for n, span in ranges.items()} for one in uploads)
            for name, values in self._aggregate(round_number, parts).items():
                merged[name].view(-1)[slice(*ranges[name])] = values
        return merged

    def _aggregate(self, round_number: int, uploads: Iterable[Tensors]) -> Tensors:
        arrays, _ = self._flower.aggregate_train(round_number, list(map(_upload, uploads)))
        return {name: tensor.float() for name, tensor in from_array_record(arrays).items()}

    def save(self) -> Snapshot:
        saved = super().save()
        for moment in _MOMENTS:
            if arrays := getattr(self._flower, moment, None):
                saved.tensors[moment] = {name: torch.tensor(a) for name, a in arrays.items()}
        return saved

    def restore(self, snapshot: Snapshot) -> None:
        super().restore(snapshot)
        for moment in snapshot.tensors.keys() & _MOMENTS:
            arrays = {name: tensor.numpy() for name, tensor in snapshot.tensors[moment].items()}
            setattr(self._flower, moment, arrays)


def _batches(tensors: Tensors, size: int) -> Iterator[dict[str, tuple[int, int]]]:
    """Ranges of the flattened tensors, of at most `size` values together."""
    batch: dict[str, tuple[int, int]] = {}
    room = size
    for name, tensor in tensors.items():
        start = 0
        while start < tensor.numel():
            stop = min(start + room, tensor.numel())
            batch[name], room, start = (start, stop), room - (stop - start), stop
            if not room:
                yield batch
                batch, room = {}, size
    if batch:
        yield batch


def _upload(tensors: Tensors) -> _Upload:
    metrics = MetricRecord({"num-examples": 1})
    return _Upload(RecordDict({"arrays": to_array_record(tensors), "metrics": metrics}))
