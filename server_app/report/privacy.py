"""The report's privacy section: what the guarantee is, and what it covers."""

from collections.abc import Iterator

from fedloom.recipe import Recipe
from server_app.report.sections import Json, Section, Table
from server_app.report.text import number

_HEADER = [
    "Site",
    "Unit",
    "Epsilon, this job",
    "Epsilon, all jobs",
    "Delta",
    "Cap",
    "Noise",
    "Sample rate",
    "Public splits",
]


def privacy(recipe: Recipe, summary: Json) -> Iterator[Section]:
    if recipe.privacy is None:
        yield Section(
            "Privacy",
            "This job was not differentially private. The coordinator saw each site's updates, "
            "row counts and losses, and the result can memorise rows.",
        )
        return
    spends = {name: site["privacy"] for name, site in summary["sites"].items()}
    public = any(spend["public_splits"] for spend in spends.values() if spend)
    held_out = (
        "Rows in a split that a site declared public are not covered, and their scores are exact. "
        "All other losses and scores are noised and charged"
        if public
        else "No split was declared public, so all losses and scores here are noised and charged"
    )
    if summary.get("synthetic", {}).get("evaluation"):
        held_out += ", except for the comparison with real rows, which only a simulation can make"
    yield Section(
        "Privacy",
        "Each site added its own full noise, and trained only by DP-SGD. Its epsilon bounds what "
        "all its replies together can tell, even to the coordinator, about one unit being added to "
        "or removed from its data. That covers its updates, counts and votes, its size, its "
        f"decisions and the job's result. {held_out}. Token counts, training losses and timings "
        "were withheld. Not covered: when a reply arrived, and whether a site failed.",
        table=Table(_HEADER, [[name, *_cells(spend)] for name, spend in spends.items()]),
    )


def _cells(spend: Json | None) -> list[str]:
    if spend is None:
        return ["n/a"] * (len(_HEADER) - 1)
    return [
        spend["unit"] or "row",
        number(spend["job_epsilon"]),
        "unbounded" if spend["epsilon"] is None else number(spend["epsilon"]),
        f"{spend['delta']:g}",
        f"{spend['epsilon_cap']:g}" if spend["epsilon_cap"] else "none",
        f"{spend['noise_multiplier']:g}",
        f"{spend['sample_rate']:.3g}",
        ", ".join(spend["public_splits"]) or "none",
    ]
