"""How long to wait before looking again, where nothing can wake us."""

import time

SHORTEST_PAUSE = 0.02
_SHARE = 0.25  # of the time without news, which is what a look can then come late by


def pause_after(quiet_seconds: float, longest: float) -> float:
    return min(SHORTEST_PAUSE + _SHARE * quiet_seconds, longest)


class Poller:
    """Looks often just after some work, when more is likely, and ever less while none comes."""

    def __init__(self) -> None:
        self._busy_at = time.monotonic()

    def note_work(self) -> None:
        self._busy_at = time.monotonic()

    def sleep(self, longest: float) -> None:
        time.sleep(pause_after(time.monotonic() - self._busy_at, longest))
