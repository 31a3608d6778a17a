"""What a running job tells whoever is watching, as events that any display can show."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Literal

from fedloom.wording import printable

SiteState = Literal[
    "waiting",
    "offline",
    "training",
    "scoring",
    "done",
    "paused",
    "abstained",
    "late",
    "failed",
    "rejected",
]


@dataclass(frozen=True)
class Event:
    kind: Literal["note", "warning", "stage", "site"]
    text: str  # for a site, its `SiteState`
    site: str | None = None
    loss: float | None = None
    seconds_left: float | None = None
    is_noised: bool = False  # a small site's noised loss can be anything, even 0

    @property
    def loss_text(self) -> str:
        return "" if self.loss is None else f"{self.loss:.3f}{' (noised)' * self.is_noised}"


Watcher = Callable[[Event], None]


class Progress:
    """Estimates the time left from how long recent requests took and how many may follow."""

    def __init__(self, watcher: Watcher) -> None:
        self.requests_left = 0
        self.at_once = 1
        self._watcher = watcher
        self._durations: deque[float] = deque(maxlen=24)

    def note(self, text: str) -> None:
        self._watcher(Event("note", text))

    def warn(self, text: str) -> None:
        self._watcher(Event("warning", text))

    def stage(self, title: str) -> None:
        self._watcher(Event("stage", title, seconds_left=self._seconds_left()))

    def site(
        self, site: str, state: SiteState, loss: float | None = None, is_noised: bool = False
    ) -> None:
        self._watcher(Event("site", state, site, loss, self._seconds_left(), is_noised))

    def request_took(self, seconds: float) -> None:
        self._durations.append(seconds)
        self.requests_left -= 1

    def _seconds_left(self) -> float | None:
        if not self._durations:
            return None
        return math.ceil(max(self.requests_left, 0) / self.at_once) * median(self._durations)


def time_left(seconds: float | None) -> str:
    """An upper estimate: a job may stop by itself before its last round."""
    if seconds is None:
        return ""
    minutes = math.ceil(seconds / 60)
    if minutes <= 1:
        return "under a minute left"
    hours, minutes = divmod(minutes, 60)
    return f"about {f'{hours} h ' if hours else ''}{minutes} min left"


def plain_line(event: Event) -> str | None:
    """The event for a log or a pipe, or None if it is worth showing only on a live display."""
    if event.kind == "site":
        if event.text in ("waiting", "training", "scoring"):
            return None
        loss = "" if event.loss is None else f", loss {event.loss_text}"
        return printable(f"  {event.site}: {event.text}{loss}")
    left = time_left(event.seconds_left)
    prefix = "Warning: " if event.kind == "warning" else ""
    return printable(prefix + event.text + (f" ({left})" if left else ""))


def print_event(event: Event) -> None:
    if (line := plain_line(event)) is not None:
        print(line, flush=True)
