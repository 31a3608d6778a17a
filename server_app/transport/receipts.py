"""Holds each site's latest signed receipt, and hands it back with every request.

A site whose disk was wiped or rolled back learns from it what it has spent.
"""

import fcntl
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedloom.storage.files import write_atomically

_MAX_CHARACTERS = 10**7


@dataclass(frozen=True)
class HeldReceipts:
    folder: Path

    def of(self, site: str) -> str:
        with suppress(FileNotFoundError):
            return (self.folder / site).read_text(encoding="utf-8")
        return ""

    def keep(self, site: str, receipt: str) -> None:
        if 0 < len(receipt) <= _MAX_CHARACTERS:
            self.folder.mkdir(exist_ok=True)
            with (self.folder / ".lock").open("w") as lock:  # several jobs may run at once
                fcntl.flock(lock, fcntl.LOCK_EX)
                write_atomically(self.folder / site, receipt)
