"""A Flower strategy that addresses sites by name, can be saved, and can say it has finished."""

import logging
import time
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedloom.messages import Options, Reply, Report
from fedloom.messages.wire import from_array_record, to_array_record
from fedloom.tensors import Layout, Snapshot, Tensors, find_defect

_log = logging.getLogger("flwr")
_NODE_WAIT_SECONDS = 60


@dataclass(frozen=True)
class Order:
    """What one site is asked to do."""

    action: str
    tensors: Tensors = field(default_factory=dict)
    options: Options = field(default_factory=dict)
    expected: Layout = field(default_factory=dict)  # of a reply that has tensors or is done
    facts: Mapping[str, int | str] = field(default_factory=dict)  # for the record; not sent
    weighting: str = "equal"  # of the uploads, in a masked sum

    def defect_in(self, reply: Reply) -> str | None:
        state = reply.report.state
        uploads = state == "done" or (state == "paused" and reply.tensors)
        return find_defect(reply.tensors, self.expected if uploads else {})


@dataclass(frozen=True)
class RoundResult:
    """What a round did, for the record."""

    trained: bool = True  # False if the round only found that the method has finished
    weights: dict[str, float] = field(default_factory=dict)
    merge_error: float | None = None
    warning: str | None = None


NO_UPDATE = RoundResult(warning="no site sent a usable update, so the last model was kept")


def check_is_due(round_number: int, every: int) -> bool:
    """The check of one round's result rides with the next round's request, to save a message."""
    return round_number > 1 and (round_number - 1) % every == 0


class RoundStrategy(Strategy):
    """Fedloom's loop calls `plan` and `apply`; Flower's `start` reaches the same two methods.

    `plan` must follow from the saved state alone. A checkpoint is then also the saved plan of
    the next round, and a resumed job sends the very requests that the crashed one sent.
    """

    shares_nothing = False  # then every site trains in every round, whatever the participation

    def __init__(self, model: Tensors | None = None) -> None:
        self.model = model or {}
        self.drawn_from: Sequence[str] = ()  # all sites, where `plan` is given only a sample
        self.finished = False
        self._orders: dict[str, Order] = {}

    @abstractmethod
    def plan(self, round_number: int, sites: Sequence[str]) -> dict[str, Order]:
        """Orders by site. A site without one sits the round out."""

    @abstractmethod
    def apply(self, round_number: int, replies: Mapping[str, Reply]) -> RoundResult:
        """Takes in the replies that passed validation. Their tensors may not all fit in memory."""

    @abstractmethod
    def save(self) -> Snapshot: ...

    @abstractmethod
    def restore(self, snapshot: Snapshot) -> None: ...

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.model = from_array_record(arrays)
        nodes = [] if self.finished else _wait_for_nodes(grid)
        self._orders = self.plan(server_round, [str(node) for node in nodes])
        messages = []
        for node, order in self._orders.items():
            settings = ConfigRecord({**config, **order.options, "server-round": server_round})
            content = RecordDict({"arrays": to_array_record(order.tensors), "config": settings})
            messages.append(Message(content, dst_node_id=int(node), message_type=order.action))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        usable = {}
        for message in replies:
            node = str(message.metadata.src_node_id)
            reply = None if message.has_error() else _read_stock_reply(message.content)
            defect = message.error.reason if reply is None else self._orders[node].defect_in(reply)
            if reply is None or defect:
                _log.warning("Node %s is left out of round %d: %s", node, server_round, defect)
            else:
                usable[node] = reply
        if self.finished:
            return None, None
        result = self.apply(server_round, usable)
        if result.warning:
            _log.warning("Round %d: %s", server_round, result.warning)
        error = result.merge_error
        metrics = None if error is None else MetricRecord({"merge-error": error})
        return to_array_record(self.model), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return []  # checks ride with training requests

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return None

    def summary(self) -> None:
        _log.info("\t└──> Fedloom's %s, on every connected node", type(self).__name__)


def _wait_for_nodes(grid: Grid) -> list[int]:
    """The connected nodes, once their number has stopped changing."""
    deadline = time.monotonic() + _NODE_WAIT_SECONDS
    seen: list[int] = []
    while time.monotonic() < deadline:
        nodes = sorted(grid.get_node_ids())
        if nodes and nodes == seen:
            break
        seen = nodes
        time.sleep(0.2)
    return seen


def _read_stock_reply(content: RecordDict) -> Reply:
    """A reply in Flower's convention: one ArrayRecord, and a MetricRecord with `num-examples`."""
    metrics = {k: v for record in content.metric_records.values() for k, v in record.items()}
    arrays = next(iter(content.array_records.values()), ArrayRecord())
    report = Report.model_validate(
        {
            "state": "paused" if metrics.get("paused") else "done",
            "train_rows": metrics.get("num-examples"),
            "validation_loss": metrics.get("validation-loss"),
            "best_round": metrics.get("best-round"),
        }
    )
    return Reply(report, from_array_record(arrays))
