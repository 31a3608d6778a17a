"""Plots that set methods side by side."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from statistics import fmean
from typing import Any

from matplotlib.figure import Figure

from server_app.outputs.estimates import Estimate, is_within_noise
from server_app.report.plots import GREY, MARKERS, SERIES, image, label_rows, new_figure

Point = tuple[float, float]

_STANDINGS = {"better": (SERIES[0], "o"), "unclear": (GREY, "s"), "worse": (SERIES[5], "v")}


@image
def mean_against_tail(runs: Mapping[str, Sequence[Point]], score: str, is_loss: bool) -> Figure:
    """A mark per run and a large one per method, with better always up and to the right."""
    figure, axes = new_figure(rows=13)
    marks = []
    for (colour, marker), points in zip(_styles(len(runs)), runs.values(), strict=True):
        means, tails = zip(*points, strict=True)
        style: dict[str, Any] = {"color": colour, "marker": marker, "linestyle": "none"}
        axes.plot(means, tails, markersize=4, alpha=0.35, markeredgewidth=0, **style)
        marks += axes.plot(
            fmean(means), fmean(tails), markersize=11, mec="white", zorder=3, **style
        )
    for draw, values in zip(
        (axes.axvline, axes.axhline), zip(*next(iter(runs.values())), strict=True), strict=True
    ):
        draw(fmean(values), color=GREY, linewidth=0.8, linestyle="--", zorder=0)
    if is_loss:
        axes.invert_xaxis()
        axes.invert_yaxis()
    axes.set(xlabel=f"mean {score} of all sites", ylabel=f"{score} of the worst tenth")
    figure.legend(marks, [name[:28] for name in runs], loc="outside right upper", frameon=False)
    return figure


@image
def distributions(values: Mapping[str, Sequence[float]], score: str) -> Figure:
    """A dot per site, and a bar at their mean."""
    figure, axes = new_figure(rows=round(1.6 * len(values)))
    for row, ((colour, _), scores) in enumerate(
        zip(_styles(len(values)), values.values(), strict=True)
    ):
        # Steps of the golden ratio spread the dots evenly, and alike in every rebuild.
        heights = [row + 0.6 * ((0.5 + 0.618 * n) % 1 - 0.5) for n in range(len(scores))]
        axes.scatter(scores, heights, s=14, color=colour, alpha=0.6, linewidths=0)
        axes.vlines(fmean(scores), row - 0.4, row + 0.4, color="black")
    label_rows(axes, list(values))
    axes.set_xlabel(f"test {score}")
    axes.grid(axis="x", alpha=0.25)
    return figure


@image
def gains(found: Sequence[tuple[str, Estimate, str]], label: str) -> Figure:
    """A row for each name, gain and standing. A gain within its noise has a bar and no mark."""
    figure, axes = new_figure(rows=len(found) + 1)
    axes.axvline(0, color="black", linewidth=0.8)
    for standing, (colour, marker) in _STANDINGS.items():
        mine = {row: gain for row, (_, gain, its) in enumerate(found) if its == standing}
        if mine:
            ends = [gain.interval or (gain.value, gain.value) for gain in mine.values()]
            axes.hlines(list(mine), *zip(*ends, strict=True), color=colour, alpha=0.6)
            marked = {row: gain.value for row, gain in mine.items() if not is_within_noise(gain)}
            axes.scatter(
                list(marked.values()),
                list(marked),
                s=22,
                color=colour,
                marker=marker,
                label=standing,
            )
    label_rows(axes, [name for name, _, _ in found])
    axes.set_xlabel(label)
    axes.grid(axis="x", alpha=0.25)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def _styles(count: int) -> list[tuple[str, str]]:
    """When the colours run out, they come again with other shapes."""
    colours = islice(cycle(SERIES), count)
    return [(c, MARKERS[(n + n // len(SERIES)) % len(MARKERS)]) for n, c in enumerate(colours)]
