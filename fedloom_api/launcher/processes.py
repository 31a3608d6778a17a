"""Ends the engine and all that it started. They share a session, even after losing a parent."""

import os
import signal
import time
from contextlib import suppress

import psutil

_WAIT_SECONDS = 10


def end_session(session: int) -> None:
    """Kills the session's processes, except the caller. A job's files are safe against that."""
    give_up_at = time.monotonic() + _WAIT_SECONDS
    while (members := _members(session)) and time.monotonic() < give_up_at:
        for pid in members:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)


def _members(session: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            is_ours = pid not in (0, os.getpid()) and os.getsid(pid) == session
            if is_ours and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                members.append(pid)
    return members
