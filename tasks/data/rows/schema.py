"""Decides which of a record's columns stands for each of a task's. No other record has a say."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any

from tasks.columns import Columns
from tasks.data.rows.cells import is_filled
from tasks.data.rows.problems import AmbiguityError, how_to_name

Records = Iterator[tuple[str, Any]]  # each with the place that it came from

# Alpaca's names first, then Dolly's and those of prompt-and-completion and chat files.
_INSTRUCTION_NAMES = {
    "instruction": ("instruction", "prompt"),
    "input": ("input", "context"),
    "output": ("output", "response", "completion"),
    "messages": ("messages", "conversations", "conversation"),
    "history": ("history",),
    "system": ("system",),
    "tools": ("tools", "functions"),
    "reasoning": (),  # only where the user names its column
}
_BESIDE_A_PROMPT = ("input", "history", "system")
_ENTITY_NAMES = {
    "spans": ("spans", "entities"),
    "tokens": ("tokens", "words"),
    "tags": ("tags", "ner_tags"),
}
# What a row of one shape may have in place of a needed column.
_SUPPLIED_BY = {
    "messages": ("instruction", "output"),
    "tokens": ("text",),
    "tags": ("spans",),
}
# The keys by which a row or a turn says whether its response is to be learnt, and what says so.
LEARNT_IF = {
    **dict.fromkeys(("label", "kto_tag", "train", "training", "trainable"), True),
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_weight"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_FILE_NAMES = ("file_name", "filename", "image_path")  # if there is no column `image`
_SPACING = re.compile(r"[\s_\ufeff\u200b]+")
_NAMES_SHOWN = 20


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """What "Patient ID" and "patient_id" have in common."""
    return _SPACING.sub(" ", unicodedata.normalize("NFC", name)).strip().lower()


@dataclass(frozen=True)
class Notation:
    """What the owner of a table says of its cells."""

    decimal: str | None = None
    values: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    is_private: bool = False  # at a real site, where no row may affect how another is read


class Schema:
    """What a reader knows of a file beforehand."""

    def __init__(
        self,
        columns: Columns,
        encoding: str | None = None,
        keeps_blank_rows: bool = False,
        notation: Notation | None = None,
    ) -> None:
        self.notation = notation or Notation()
        self.columns, self.encoding, self.keeps_blank_rows = columns, encoding, keeps_blank_rows
        self.takes_conversations = "instruction" in columns.required and not (
            columns.labels or columns.is_table
        )
        self._accepted: dict[str, tuple[str, ...]] = {name: (name,) for name in columns.names}
        if self.takes_conversations:
            self._accepted |= _INSTRUCTION_NAMES
            self._accepted |= {name: (name,) for name in columns.names if name == "reasoning"}
        if columns.shape == "entities":
            self._accepted |= _ENTITY_NAMES
        if columns.shape == "pairs":
            self._accepted |= {name: _INSTRUCTION_NAMES[name] for name in _BESIDE_A_PROMPT}
            self._accepted["prompt"] = ("prompt", "instruction", "question")
        if columns.shape == "label-lists" and columns.labels == ("label",):
            self._accepted["label"] = ("label", "labels")
        self.mapped = {
            name: source
            for name in self._accepted
            for asked, source in columns.sources.items()
            if column_key(asked) == column_key(name)
        }
        self._accepted |= {name: (own,) if own else () for name, own in self.mapped.items()}
        self.names = list(self._accepted)  # those that a mapping can give a source
        # A column that the user has given a meaning has no other.
        explained = set(map(column_key, (*columns.names, *chain(*columns.sources.items()))))
        self.has_other_system = "system" in explained and "system" not in self.mapped
        self.has_other_split = "split" in explained
        self.learns_responses = self.takes_conversations and "output" in columns.required
        self.marks = set(map(column_key, LEARNT_IF if self.learns_responses else ())) - explained
        # Labels and ids, as opposed to text that must stay exactly as it is.
        ids = set(columns.names) - {*columns.content, "file"} if columns.content else set()
        self.naming = {*columns.labels, *ids.difference(columns.numbers, columns.kinds)}
        if not columns.has_one_label:
            self.naming -= set(columns.labels)
        self._sources = lru_cache(maxsize=256)(self._find_sources)

    def sources(self, found: Iterable[str]) -> dict[str, list[str]]:
        """For each column of the task, the names in `found` that claim to be it."""
        return self._sources(tuple(found))

    def lacking(self, found: Iterable[str]) -> list[str]:
        """The needed columns that are not in `found`."""
        sources = self.sources(found)
        others = sources.keys() - self.columns.names
        supplied = [name for other in others for name in _SUPPLIED_BY.get(other, ())]
        return [n for n in self.columns.required if n not in sources and n not in supplied]

    def fits(self, found: Iterable[str]) -> bool:
        return not self.lacking(found)

    def unfound(self, found: Iterable[str]) -> list[str]:
        """The columns for which the user gave a name that is not in `found`."""
        sources = self.sources(found)
        return [name for name, own in self.mapped.items() if own and name not in sources]

    def unknown(self, names: Iterable[str]) -> list[str]:
        """Those of `names` that are no columns of the task."""
        return [name for name in names if column_key(name) not in map(column_key, self.names)]

    def cells(self, record: dict[str, Any]) -> dict[str, Any]:
        return {
            name: record[claims[0]] if len(claims) == 1 else _choose(record, name, claims)
            for name, claims in self.sources(record).items()
        }

    def missing(self, found: Iterable[str]) -> str:
        found = list(found)
        first, *more = dict.fromkeys([*self.lacking(found), *self.unfound(found)])
        absent = " or ".join(repr(self.mapped.get(name) or name) for name in (first, *more))
        others = ", ".join(repr(other[:40]) for other in found[:_NAMES_SHOWN]) or "none"
        key = how_to_name(" and .".join((first, *more)))
        fix = "ones that hold them, or name those" if more else "one that holds it, or name it"
        return f"there is no column {absent}, only {others}. Rename the {fix} in {key}."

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
            if name in self.columns.images[:1] and name not in self.mapped and not keys:
                keys = [key for key in map(column_key, _FILE_NAMES) if key in by_key][:1]
            if keys:
                sources[name] = [claim for key in keys for claim in by_key[key]]
        return sources


def _choose(record: dict[str, Any], name: str, claims: list[str]) -> Any:
    """A table that mixes shapes has `input` and `context`, say, and each row fills in one."""
    for one, other in pairwise(claims):
        if column_key(one) == column_key(other):
            raise AmbiguityError(f"two columns have the same name: {one!r}, {other!r}.")
    chosen, *others = [claim for claim in claims if is_filled(record[claim])] or claims[:1]
    for other in others:
        if record[other] != record[chosen]:
            raise AmbiguityError(
                f"{chosen!r} and {other!r} differ, and either could be the {name}. Join them, or "
                f"name the one to read in {how_to_name(name)}."
            )
    return record[chosen]
