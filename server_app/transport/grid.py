"""Carries requests to sites over a Flower grid, and waits for each until its deadline."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid

from fedloom.errors import JobError, first_line
from fedloom.messages import Reply, Request
from fedloom.messages.wire import MESSAGE_TYPE, RequestPacker, unpack_reply
from fedloom.runtime.code_identity import code_digest

_POLL_SECONDS = 0.02
_NODE_WAIT_SECONDS = 120
_TTL_MARGIN_SECONDS = 12 * 3600  # an expired message would free a node that is still busy


@dataclass(frozen=True)
class Absence:
    """Why a site has no usable reply."""

    state: Literal["late", "failed", "rejected"]
    reason: str
    detail: str = ""  # for the screen alone, since an error's text may quote a row

    @property
    def told(self) -> str:
        return f"{self.reason} ({self.detail})" if self.detail else self.reason


@dataclass(frozen=True)
class Delivery:
    site: str
    outcome: Reply | Absence
    seconds: float


class Transport(Protocol):
    def capacity(self) -> int:
        """How many requests can be under way at once."""

    def exchange(
        self,
        requests: Mapping[str, Request],
        deadline: float,
        on_state: Callable[[str, bool], None],
        has_quorum: Callable[[], bool],
    ) -> Iterator[Delivery]:
        """Yields one delivery per request, each within `deadline` seconds of its sending.

        `on_state` hears that a site has been sent its request (True), or is offline (False).
        """


@dataclass(frozen=True)
class _UnderWay:
    site: str
    node: int
    sent_at: float


class SimulatedTransport:
    """Treats nodes as workers, so any number of sites runs on any number of nodes.

    A request is sent only when a node is free, so a site's deadline does not run while it waits
    for its turn.
    """

    def __init__(self, grid: Grid, routes: Mapping[str, Mapping[str, str | bytes]]) -> None:
        """A site's route tells a worker where the site's folder and rows are."""
        self._grid = grid
        self._routes = routes
        # Late requests. Each keeps its node busy until its reply arrives, and is then dropped.
        self._given_up: dict[str, _UnderWay] = {}

    def capacity(self) -> int:
        return len(self._nodes())

    def exchange(
        self,
        requests: Mapping[str, Request],
        deadline: float,
        on_state: Callable[[str, bool], None],
        has_quorum: Callable[[], bool],
    ) -> Iterator[Delivery]:
        waiting, nodes, packer = deque(requests), set(self._nodes()), RequestPacker()
        under_way: dict[str, _UnderWay] = {}
        last_activity = time.monotonic()
        while waiting or under_way:
            free = nodes - {r.node for r in (*under_way.values(), *self._given_up.values())}
            while waiting and free:
                site, node = waiting.popleft(), free.pop()
                message_id = self._send(site, packer.pack(requests[site]), node, deadline)
                under_way[message_id] = _UnderWay(site, node, time.monotonic())
                on_state(site, True)

            pulled = self._grid.pull_messages([*under_way, *self._given_up])
            replies = {message.metadata.reply_to_message_id: message for message in pulled}
            now = time.monotonic()
            if under_way or replies:
                last_activity = now
            elif now - last_activity > deadline:
                stuck = ", ".join(sorted({request.site for request in self._given_up.values()}))
                raise JobError(
                    f"Every worker is stuck on a late request, for {stuck}. Finished rounds are "
                    "saved. Fix the cause or raise federation.deadline_seconds, and resume."
                )
            for message_id in replies:
                self._given_up.pop(message_id, None)

            for message_id, request in list(under_way.items()):
                if message_id in replies:
                    outcome = _open(replies[message_id], request.site)
                elif now - request.sent_at > deadline:
                    self._given_up[message_id] = request
                    outcome = Absence("late", f"it did not answer within {deadline:g} s")
                else:
                    continue
                del under_way[message_id]
                yield Delivery(request.site, outcome, now - request.sent_at)
            if not replies:
                time.sleep(_POLL_SECONDS)

    def _nodes(self) -> list[int]:
        give_up_at = time.monotonic() + _NODE_WAIT_SECONDS
        while not (nodes := sorted(self._grid.get_node_ids())):  # empty just after the start
            if time.monotonic() > give_up_at:
                raise JobError(f"No Flower node came up within {_NODE_WAIT_SECONDS} s.")
            time.sleep(_POLL_SECONDS)
        return nodes

    def _send(self, site: str, content: RecordDict, node: int, deadline: float) -> str:
        content["simulation"] = ConfigRecord({**self._routes[site], "code": code_digest()})
        message = Message(content, node, MESSAGE_TYPE, ttl=deadline + _TTL_MARGIN_SECONDS)
        for message_id in self._grid.push_messages([message]):
            if message_id:
                return message_id
        raise JobError(f"Flower did not accept the request for {site}.")


def _open(message: Message, site: str) -> Reply | Absence:
    if not message.has_error():
        return read_reply(message.content)
    reason = str(message.error.reason).strip()
    if message.error.code != ErrorCode.UNKNOWN:
        return Absence("failed", "Flower reported an error", reason[-300:])
    # Flower keeps handing requests to a broken Ray actor, so going on would fail every site.
    worker = f"The worker that served {site}"
    if "Traceback (most recent call last)" in reason:  # a killed process leaves none
        cause = reason.removesuffix("'>").strip().splitlines()[-1][:300]
        advice = "Check that its Python can import Fedloom and any code of your own, and resume."
        raise JobError(f"{worker} could not start: {cause}\n{advice}", f"{worker} could not start.")
    raise JobError(
        f"{worker} died, perhaps for lack of memory. Resume the job, if need be with fewer "
        "simulation.workers."
    )


def read_reply(content: RecordDict) -> Reply | Absence:
    try:
        return unpack_reply(content)
    except (KeyError, TypeError, ValueError) as error:
        return Absence("rejected", f"its reply is malformed ({first_line(error)})")
