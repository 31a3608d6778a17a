"""The report's sections on a predictor that is made of levels."""

from collections.abc import Collection, Iterator
from statistics import fmean

from server_app.report import plots
from server_app.report.sections import Json, Section


def levels(summary: Json, drowned: Collection[str]) -> Iterator[Section]:
    """The validation losses of the sites `drowned` are all privacy noise."""
    tried = {name: site["levels"] for name, site in summary["sites"].items() if site.get("levels")}
    if not tried:
        return
    kinds = dict(sorted((one["level"], one["kind"]) for own in tried.values() for one in own))
    names = [f"{level}: {kind}" for level, kind in kinds.items()]
    cells, losses = {}, {}
    for site, own in tried.items():
        by_level = {one["level"]: one for one in own}
        cells[site] = [_cell(by_level.get(level)) for level in kinds]
        if site not in drowned:
            losses[site] = _losses(by_level, list(kinds))
    models = fmean(summary["sites"][site]["models"] for site in tried)
    yield Section(
        "Who kept which level",
        "A site keeps a level only if that lowers its own validation loss. A number is the site's "
        f"cluster at that level. On average a site kept {models:.1f} of {len(kinds)} levels.",
        plots.levels(cells, names),
    )
    if any(losses.values()):
        yield Section(
            "Loss as levels are added",
            "Each site's validation loss with the levels that it has kept so far.",
            plots.curves(losses, "validation loss", "after level"),
        )


def _cell(judged: Json | None) -> tuple[bool | None, int | None]:
    return (judged["kept"], judged["cluster"]) if judged else (None, None)


def _losses(by_level: dict[int, Json], all_levels: list[int]) -> dict[int, float]:
    losses, latest = {}, None
    for level in all_levels:
        if level in by_level and by_level[level]["kept"]:
            latest = by_level[level]["validation_loss"]
        if latest is not None:
            losses[level] = latest
    return losses
