"""A study's results in a few lines, for the terminal."""

from collections.abc import Sequence
from typing import Any

from fedloom_cli.study.tails import direction
from server_app.report.text import number

Record = dict[str, Any]


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """The first `left` columns hold words, and the others numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if n < left else cell.rjust(width)
            for n, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def closing_text(summary: Record) -> str:
    if not summary["scores"]:
        return "No run has any scores."
    main, *others = summary["scores"]
    better = "higher" if direction(main) > 0 else "lower"
    lines = ["", f"Test {main} over the sites ({better} is better), as means over replicates."]
    for partition in dict.fromkeys(entry["partition"] for entry in summary["methods"]):
        head = [partition, "runs", "mean", "worst tenth", "worst", *others]
        rows = [_row(e, main, others) for e in summary["methods"] if e["partition"] == partition]
        lines += ["", *aligned([[*head, "models", "steps", "MB sent"], *rows])]
    return "\n".join(lines)


def _row(entry: Record, main: str, others: Sequence[str]) -> list[str]:
    def score(name: str, statistic: str) -> str:
        return number(((entry["scores"] or {}).get(name) or {}).get(statistic))

    cost = entry["cost"]
    return [
        entry["method"],
        str(entry["replicates"]),
        *(score(main, statistic) for statistic in ("mean", "worst_tenth", "worst")),
        *(score(name, "mean") for name in others),
        "n/a" if entry["models"] is None else f"{entry['models']:.1f}",
        f"{cost['steps']:,.0f}" if cost else "n/a",
        f"{(cost['bytes_up'] + cost['bytes_down']) / 1e6:,.1f}" if cost else "n/a",
    ]
