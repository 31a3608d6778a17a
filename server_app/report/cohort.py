"""A description of the cohort, for the page and the terminal."""

from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from typing import Any

from fedloom.report.table import Table
from fedloom.report.wording import counted, significant

HIDDEN = "hidden"

Statistics = Mapping[str, Any]  # as summary.json has them


def headline(statistics: Statistics, sites: int) -> str:
    if (rows := statistics["rows"]) is None:
        return "There are too few patients to describe."
    size = f"about {counted(rows, 'unit')}" if "noise" in statistics else counted(rows, "row")
    columns = counted(len(statistics["columns"]), "column")
    return f"The cohort has {size} at {counted(sites, 'site')}, described by {columns}."


def explanation(statistics: Statistics) -> str:
    if "noise" in statistics:
        return (
            f"Every figure carries privacy noise. A count may be off by "
            f"{2 * statistics['noise']:.0f} either way, and a patient counts once."
        )
    return (
        f"A count under {statistics['min_cell']} is hidden, and so is any figure that would give "
        "it away." + " A star marks where a site stands out." * bool(statistics.get("differs"))
    )


def table_one(statistics: Statistics, by_site: bool = True) -> Table:
    sites = statistics.get("sites", {}) if by_site else {}
    rows = [["Rows", *(f"{n or 0:,}" for n in (statistics["rows"], *sites.values()))]]
    for column in statistics["columns"]:
        parts = [column["all"], *(column["sites"].get(site) for site in sites)]
        marks = ["", *(" *" * (column["name"] in statistics["differs"].get(s, ())) for s in sites)]
        cells = [dict(_cells(column, own)) if own else {} for own in parts]
        for name in cells[0]:
            if not name.endswith(", missing") or column["all"]["missing"] != 0:
                rows.append(
                    [name, *(c.get(name, HIDDEN) + m for c, m in zip(cells, marks, strict=True))]
                )
    return Table(["", "All sites", *sites], rows)


def _cells(column: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    name, kind = column["name"], column["kind"]

    def shown(key: str) -> str:
        if kind == "date" and key != "std":
            return (date(1970, 1, 1) + timedelta(round(own[key]))).isoformat()
        return significant(own[key], own["std"]) + (" days" if kind == "date" else "")

    absent = HIDDEN if column["sites"] or None in own["cells"] else "n/a"
    if own["count"] == 0:
        absent = "none"
    if kind in ("category", "binary"):
        for cell, count in zip(column["cells"], own["cells"], strict=True):
            share = f" ({min(count / own['count'], 1):.1%})" if count and own["count"] else ""
            if kind == "category" or cell == "1":
                yield f"{name} = {cell}", HIDDEN if count is None else f"{count:,}{share}"
    else:
        mean = absent if own["mean"] is None else f"{shown('mean')} ({shown('std')})"
        yield f"{name}, mean (SD)", mean
        if own["median"] is not None:
            absent = f"{shown('median')} ({shown('q25')} to {shown('q75')})"
        yield f"{name}, median (quartiles)", absent
    yield f"{name}, missing", HIDDEN if own["missing"] is None else f"{own['missing']:,}"
