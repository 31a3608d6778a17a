"""What the readers have to say of the files: how they were read, and which rows cannot be used."""

import re
from collections import Counter
from dataclasses import dataclass, field

from fedloom.errors import InputError
from fedloom.report.wording import counted

SKIP_THEM = (
    "To leave out all rows that cannot be used, set data.skip_bad_rows = true (at a site: in "
    "site.toml)."
)
_PARTICULARS = re.compile(
    r"/.*(?=: | must )|(?<= is )'.*'(?=, and must)|\d+"
)  # a path, cell or number
_PLACES_SHOWN = 3  # beside the first


class BlankError(ValueError):
    """A row has nothing in a column that the task needs."""


class AmbiguityError(ValueError):
    """Only the file's owner can tell how a row is meant. Leaving it out would be no answer."""


def how_to_name(name: str) -> str:
    return f"data.columns.{name} (for a command: with --column; at a site: in site.toml)"


def how_to_ignore(key: str) -> str:
    return f'set data.columns.{key} = "" (for a command: --column {key}=; at a site: in site.toml)'


@dataclass
class Problem:
    """All the rows of one source that have the same fault."""

    source: str
    cause: str  # of the first
    places: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        first, *others = self.places
        shown = ", ".join(others[:_PLACES_SHOWN] + ["…"] * (len(others) > _PLACES_SHOWN))
        more = f" The same in {counted(len(others), 'more row')} ({shown})." if others else ""
        return f"{self.source}, {first}: {self.cause}{more}"


@dataclass
class ReadLog:
    goes_on: bool = False  # after a row that cannot be used
    advice: str = f" {SKIP_THEM}"
    notes: list[str] = field(default_factory=list)
    headers: dict[str, str | None] = field(default_factory=dict)  # each with what it was read as
    problems: dict[tuple[str, str], Problem] = field(default_factory=dict)

    def refuse(self, source: str, place: str, cause: object, may_be_alone: bool = True) -> None:
        if not self.goes_on:
            raise InputError(f"{source}, {place}: {cause}{self.advice * may_be_alone}") from None
        kind = source, _PARTICULARS.sub("", str(cause))
        self.problems.setdefault(kind, Problem(source, str(cause))).places.append(place)

    def problems_of(self, source: str) -> list[Problem]:
        return [problem for problem in self.problems.values() if problem.source == source]

    def warnings(self) -> list[str]:
        """For a job's outputs, so without causes and places, which may quote a row."""
        counts = Counter(one.source for one in self.problems.values() for _ in one.places)
        return self.notes + [
            f"{source}: skip_bad_rows leaves out {counted(rows, 'row')}. fedloom check says why."
            for source, rows in counts.items()
        ]
