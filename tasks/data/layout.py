"""Decides which of a record's columns stands for each of a task's. No other record has a say."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise
from typing import Any

from tasks.base import Columns
from tasks.data.cells import is_filled

Records = Iterator[tuple[str, Any]]  # each with the place that it came from

# Alpaca's names first, then Dolly's and those of prompt-and-completion and chat files.
_INSTRUCTION_NAMES = {
    "instruction": ("instruction", "prompt"),
    "input": ("input", "context"),
    "output": ("output", "response", "completion"),
    "messages": ("messages", "conversations", "conversation"),
    "history": ("history",),
    "system": ("system",),
}
_SPACING = re.compile(r"[\s_\ufeff\u200b]+")
_NAMES_SHOWN = 20


def column_key(name: str) -> str:
    """What "Patient ID" and "patient_id" have in common."""
    return _SPACING.sub(" ", unicodedata.normalize("NFC", name)).strip().lower()


class Layout:
    def __init__(self, columns: Columns) -> None:
        self.columns = columns
        self.takes_conversations = "instruction" in columns.required and not columns.labels
        self._accepted: dict[str, tuple[str, ...]] = {name: (name,) for name in columns.names}
        if self.takes_conversations:
            self._accepted |= _INSTRUCTION_NAMES
        self.mapped = {
            name: source
            for name in self._accepted
            for asked, source in columns.sources.items()
            if column_key(asked) == column_key(name)
        }
        self._accepted |= {name: (source,) for name, source in self.mapped.items()}
        # Labels and ids, as opposed to text that must stay exactly as it is.
        ids = set(columns.names) - {*columns.content, "file"} if columns.content else set()
        self.naming = {*columns.labels, *ids}
        self._sources = lru_cache(maxsize=256)(self._find_sources)

    @property
    def names(self) -> list[str]:
        """Those that a mapping can give a source."""
        return list(self._accepted)

    def sources(self, found: Iterable[str]) -> dict[str, list[str]]:
        """For each column of the task, the names in `found` that claim to be it."""
        return self._sources(tuple(found))

    def fits(self, found: Iterable[str]) -> bool:
        sources = self.sources(found)
        supplied = ("instruction", "output") if "messages" in sources else ()
        return all(name in sources or name in supplied for name in self.columns.required)

    def cells(self, record: dict[str, Any], passed_over: list[str]) -> dict[str, Any]:
        return {
            name: record[claims[0]] if len(claims) == 1 else _choose(record, claims, passed_over)
            for name, claims in self.sources(record).items()
        }

    def missing(self, name: str, found: Iterable[str]) -> str:
        others = ", ".join(repr(other[:40]) for other in list(found)[:_NAMES_SHOWN]) or "none"
        return (
            f"there is no column {self.mapped.get(name, name)!r}, only {others}. Rename the one "
            f"that holds it, or name that one in data.columns.{name} (for a command: with "
            "--column; at a site: in site.toml)."
        )

    def _find_sources(self, found: tuple[str, ...]) -> dict[str, list[str]]:
        by_key: dict[str, list[str]] = {}
        for name in found:
            by_key.setdefault(column_key(name), []).append(name)
        # With instruction = "input", that column is not the input as well.
        taken = {
            column_key(self.mapped[name]) for name in _INSTRUCTION_NAMES if name in self.mapped
        }
        sources = {}
        for name, accepted in self._accepted.items():
            keys = [key for key in map(column_key, accepted) if key in by_key]
            if name in _INSTRUCTION_NAMES and name not in self.mapped:
                keys = [key for key in keys if key not in taken]
            if keys:
                sources[name] = [claim for key in keys for claim in by_key[key]]
        # Beside plain rows, a column called "system" may as well name an organ system.
        if self.takes_conversations and "system" not in self.mapped and "messages" not in sources:
            sources.pop("system", None)
        return sources


def _choose(record: dict[str, Any], claims: list[str], passed_over: list[str]) -> Any:
    """A table that mixes shapes has `input` and `context`, say, and each row fills in one."""
    for one, other in pairwise(claims):
        if column_key(one) == column_key(other):
            raise ValueError(f"two columns have the same name: {one!r}, {other!r}.")
    chosen, *others = [claim for claim in claims if is_filled(record[claim])] or claims[:1]
    passed_over += [
        f"{other!r} is not read, since {chosen!r} is filled in too"
        for other in others
        if record[other] != record[chosen]
    ]
    return record[chosen]
