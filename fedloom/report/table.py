"""A table of text, which a page and a terminal show alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import rich.console
import rich.table

from fedloom.report.wording import printable

Row = Mapping[str, str]

_NEVER_WRAP = 100_000  # characters: the text may go to a file, and a row must stay one line


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footer: Sequence[Sequence[str]] = ()
    left: int = 1  # so many columns hold words, and the others numbers

    @classmethod
    def of(cls, rows: Sequence[Row], footer: Sequence[Row] = (), left: int = 1) -> "Table":
        """From rows that name their columns, which therefore cannot be named by users."""
        header = list(dict.fromkeys(column for row in rows for column in row))
        body = [[row.get(column, "n/a") for column in header] for row in rows]
        return cls(header, body, [[row.get(c, "") for c in header] for row in footer], left)

    def text(self) -> str:
        grid = rich.table.Table.grid(padding=(0, 2))
        for column in range(len(self.header)):
            grid.add_column(justify="left" if column < self.left else "right")
        for row in (self.header, *self.rows, *self.footer):
            grid.add_row(*map(printable, row))
        console = rich.console.Console(width=_NEVER_WRAP, markup=False, emoji=False)
        lines = console.render_lines(grid, pad=False)
        return "\n".join("".join(part.text for part in line).rstrip() for line in lines)
