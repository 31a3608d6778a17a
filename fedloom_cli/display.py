"""Live progress: a table of sites on a terminal, plain lines anywhere else."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from fedloom.report.wording import printable
from server_app.rounds.progress import Event, Watcher, plain_line, print_event, time_left

_MAX_ROWS = 16
_QUIET_SECONDS = 120  # how long a study's log may go without a line
_STYLES = {
    "late": "bold red",
    "failed": "bold red",
    "rejected": "bold red",
    "offline": "red",
    "training": "bold green",
    "scoring": "green",
    "paused": "yellow",
    "abstained": "yellow",
    "done": "",
    "waiting": "dim",
}


@contextmanager
def open_display(live: bool = True) -> Iterator[Watcher]:
    console = Console()
    if not (live and console.is_terminal) or console.is_dumb_terminal:
        yield _Log().show
        return
    with Live(console=console, refresh_per_second=4, transient=True) as screen:
        board = _Board(screen)
        yield board.show
        board.close_stage()


class _Log:
    def __init__(self) -> None:
        self._last_line_at = time.monotonic()

    def show(self, event: Event) -> None:
        if event.kind != "status":
            print_event(event)
        elif time.monotonic() - self._last_line_at > _QUIET_SECONDS:
            print(printable(event.text), flush=True)
        else:
            return
        self._last_line_at = time.monotonic()


class _Board:
    """Events only change its state. It is drawn a few times a second, however many there are."""

    def __init__(self, screen: Live) -> None:
        self._screen = screen
        self._spinner = Spinner("dots", "Reading the data and the model")
        self._stage = ""
        self._states: dict[str, str] = {}
        self._losses: dict[str, str] = {}
        self._left = ""
        screen.update(self)

    def __rich__(self) -> RenderableType:
        if not self._stage:
            return self._spinner
        self._spinner.update(text=Text.assemble((self._stage, "bold"), "  ", self._left))
        return Group(self._spinner, self._sites(self._states.copy()))  # drawn on another thread

    def show(self, event: Event) -> None:
        if event.kind in ("note", "warning"):
            style = "yellow" if event.kind == "warning" else ""
            self._screen.console.print(Text(plain_line(event) or "", style), soft_wrap=True)
            return
        if event.kind == "status":
            self._spinner.update(text=Text(printable(event.text)))
            return
        if event.site is None:
            self.close_stage()
            self._stage, self._states = event.text, {}
        else:
            self._states[event.site] = event.text
            if event.loss_text:
                self._losses[event.site] = event.loss_text
        self._left = time_left(event.seconds_left)

    def close_stage(self) -> None:
        """Leaves a line about the finished stage above the live table."""
        if self._stage:
            self._screen.console.print(Text(f"{self._stage}: {_tally(self._states)}"))

    def _sites(self, states: dict[str, str]) -> RenderableType:
        table = Table("site", "state", "latest loss", box=None, header_style="dim")
        shown = list(states)
        if len(shown) > _MAX_ROWS:  # then those that need attention, or are at work
            shown = sorted(shown, key=lambda s: list(_STYLES).index(states[s]))[:_MAX_ROWS]
            table.caption = _tally(states)
        for site in shown:
            state = states[site]
            table.add_row(
                Text(printable(site)),
                Text(f"{state:<9}", _STYLES[state]),
                self._losses.get(site, ""),
            )
        return table


def _tally(states: dict[str, str]) -> str:
    return ", ".join(f"{n} {state}" for state, n in Counter(states.values()).items())
