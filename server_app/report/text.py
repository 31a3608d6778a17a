"""A finished job in a few lines, for the terminal."""

from typing import Any

from server_app.outputs import OutputFolder
from server_app.progress import counted


def change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.1%}" if before and after is not None else "n/a"


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def closing_text(output: OutputFolder) -> str:
    summary = output.read_summary()
    groups: dict[str, Any] = dict(summary["languages"] or summary["sites"])
    if summary["languages"]:
        across = summary["across_languages"]
        groups["mean"] = {m: {"loss": across[m].get("loss", {}).get("mean")} for m in across}
    width = max(len("Test loss"), *map(len, groups))
    lines = ["", f"{'Test loss':<{width}}   before    after   change"]
    for name, scores in groups.items():
        before, after = scores["before"].get("loss"), scores["after"].get("loss")
        cells = (number(before), number(after), change(before, after))
        lines.append(f"{name:<{width}}" + "".join(f"{cell:>9}" for cell in cells))
    cost = summary["cost"]
    saved = f" ({cost['steps_saved']:,} saved by pausing)" if cost["steps_saved"] else ""
    work = f"{cost['steps']:,} steps{saved}, {cost['tokens']:,} tokens"
    adapter: object = output.path / "adapter"
    if not (output.path / "adapter").exists():
        adapter = f"each site has its own, in jobs/{summary['job']}/adapter of its state folder"
    return "\n".join(
        [
            *lines,
            "",
            f"{counted(summary['rounds'], 'round')}, {work}.",
            f"Adapter: {adapter}",
            f"Report:  {output.report}",
        ]
    )
