"""The one page of a job, a study or a verdict. It needs no network and no other file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import jinja2

from fedloom.report.table import Table
from fedloom.report.template import PAGE, STYLE
from fedloom.storage.files import write_atomically


@dataclass(frozen=True)
class Section:
    title: str
    text: str
    plot: str | None = None  # from `fedloom.report.plots`
    table: Table | None = None
    folded: bool = False  # until the reader opens it


@dataclass(frozen=True)
class Page:
    subject: str
    headline: str
    warnings: Sequence[str]
    sections: Sequence[Section]
    facts: Mapping[str, str] = field(default_factory=dict)  # in tiles under the headline
    recipe: str = ""

    def write(self, path: Path) -> None:
        template = jinja2.Template(PAGE, autoescape=True, undefined=jinja2.StrictUndefined)
        write_atomically(path, template.render(page=self, style=STYLE))
