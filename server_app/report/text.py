"""A finished job in a few lines, for the terminal."""

from typing import Any

from server_app.outputs import OutputFolder
from server_app.progress import counted


def change(before: float | None, after: float | None) -> str:
    return f"{after / before - 1:+.1%}" if before and after is not None else "n/a"


def number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.3f}"


def loss_cells(scores: dict[str, Any]) -> list[str]:
    """Before, after and the change. A noisy loss comes with the noise's standard deviation."""
    cells = []
    for moment in ("before", "after"):
        loss, noise = scores[moment].get("loss"), scores.get("noise", {}).get(moment)
        cells.append(f"{loss:.2f} ± {noise['loss']:.2f}" if noise else number(loss))
    return [*cells, change(scores["before"].get("loss"), scores["after"].get("loss"))]


def spends_of(summary: dict[str, Any]) -> list[dict[str, Any]]:
    return [site["privacy"] for site in summary["sites"].values() if site["privacy"]]


def largest_epsilon(spends: list[dict[str, Any]]) -> str:
    totals = [spend["epsilon"] for spend in spends]
    return "unbounded" if None in totals else number(max(totals))


def closing_text(output: OutputFolder) -> str:
    summary = output.read_summary()
    groups: dict[str, Any] = dict(summary["languages"] or summary["sites"])
    if summary["languages"]:
        across = summary["across_languages"]
        groups["mean"] = {m: {"loss": across[m].get("loss", {}).get("mean")} for m in across}
    width = max(len("Test loss"), *map(len, groups))
    table = [("Test loss", ["before", "after", "change"])]
    table += [(name, loss_cells(scores)) for name, scores in groups.items()]
    column = 3 + max(len(cell) for _, cells in table for cell in cells)
    lines = [""] + [
        f"{name:<{width}}" + "".join(f"{cell:>{column}}" for cell in cells) for name, cells in table
    ]
    cost = summary["cost"]
    saved = f" ({cost['steps_saved']:,} saved by pausing)" if cost["steps_saved"] else ""
    work = f"{cost['steps']:,} steps{saved}"
    if cost["tokens"] is not None:
        work += f", {cost['tokens']:,} tokens"
    if spends := spends_of(summary):
        this_job, all_jobs = number(max(s["job_epsilon"] for s in spends)), largest_epsilon(spends)
        work += f".\nLargest epsilon at a site: {this_job} in this job, {all_jobs} in all its jobs"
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
