"""The report's plots, each returned as an image that can sit inside the page."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import ParamSpec

import matplotlib
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

Curve = Mapping[int, float]  # by round

# Okabe and Ito's palette, which colour-blind readers can tell apart.
_BLUE, _ORANGE, GREY = "#0072B2", "#E69F00", "#8A8F98"
SERIES = (_BLUE, _ORANGE, "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000", GREY)
MARKERS = "os^Dv<>P"
_STATE_COLOURS = {
    "training": _BLUE,
    "paused": _ORANGE,
    "too few rows": "#D9DCE1",
    "missing": "#000000",
    "not chosen": "#F4F5F7",
}
_MAX_LABELS = 30
_WIDTH = 8.0
# One of these in a label, and a browser would show nothing of the plot.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

_P = ParamSpec("_P")


def image(draw: Callable[_P, Figure]) -> Callable[_P, str]:
    @wraps(draw)
    def as_data_uri(*args: _P.args, **kwargs: _P.kwargs) -> str:
        with matplotlib.rc_context(), warnings.catch_warnings():
            matplotlib.rcdefaults()
            matplotlib.rcParams["text.parse_math"] = False  # a site may be called $x^$
            matplotlib.rcParams["svg.fonttype"] = "none"  # the browser has fonts for every script
            matplotlib.rcParams["svg.hashsalt"] = "fedloom"  # the same job, the same page
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            svg = io.BytesIO()
            draw(*args, **kwargs).savefig(svg, format="svg", metadata={"Date": None})
        content = _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", svg.getvalue().decode())
        return "data:image/svg+xml;base64," + base64.b64encode(content.encode()).decode()

    return as_data_uri


@image
def gains(pairs: Mapping[str, tuple[float, float]], metric: str, ends: Sequence[str]) -> Figure:
    """A line for each name, between the two `ends`."""
    figure, axes = new_figure(rows=len(pairs))
    before, after = zip(*pairs.values(), strict=True)
    rows = range(len(pairs))
    axes.hlines(rows, before, after, color=GREY, zorder=1)
    axes.scatter(
        before, rows, s=90, facecolor="white", edgecolor=GREY, linewidth=1.5, label=ends[0]
    )
    axes.scatter(after, rows, color=_BLUE, label=ends[1])
    label_rows(axes, list(pairs))
    axes.set_xlabel(metric)
    axes.grid(axis="x", alpha=0.25)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


@image
def curves(by_site: Mapping[str, Curve], measure: str, along: str = "after round") -> Figure:
    figure, axes = new_figure(rows=9)
    named = len(by_site) <= len(SERIES)
    lines = []
    for index, curve in enumerate(by_site.values()):
        lines += axes.plot(
            list(curve),
            list(curve.values()),
            color=SERIES[index] if named else _BLUE,
            marker=MARKERS[index] if named else ".",
            markersize=4,
            markevery=max(1, len(curve) // 25),
            alpha=1 if named else 0.35,
        )
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel=along, ylabel=measure)
    axes.grid(alpha=0.25)
    if named:
        figure.legend(lines, list(by_site), loc="outside right upper", frameon=False)
    return figure


@image
def activity(states: Mapping[str, Sequence[str]]) -> Figure:
    """A cell per site and round, coloured by what the site did."""
    figure, axes = new_figure(rows=len(states))
    names = list(_STATE_COLOURS)
    cells = [[names.index(state) for state in row] for row in states.values()]
    rounds = len(cells[0])
    is_small = rounds <= 60 and len(cells) <= _MAX_LABELS
    axes.pcolormesh(
        [number + 0.5 for number in range(rounds + 1)],
        [row - 0.5 for row in range(len(cells) + 1)],
        cells,
        cmap=ListedColormap(list(_STATE_COLOURS.values())),
        vmin=0,
        vmax=len(names) - 1,
        edgecolors="white" if is_small else "none",
        rasterized=not is_small,
    )
    label_rows(axes, list(states))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_xlabel("round")
    seen = {state for row in states.values() for state in row}
    keys = [Patch(color=c, label=state) for state, c in _STATE_COLOURS.items() if state in seen]
    figure.legend(handles=keys, loc="outside upper right", ncols=len(keys), frameon=False)
    return figure


@image
def composition(rows: Mapping[str, Mapping[str, int]]) -> Figure:
    """Each site's training rows by language or label, shaded by their share of the site."""
    figure, axes = new_figure(rows=len(rows))
    languages = sorted({language for counts in rows.values() for language in counts})
    counts = [[held.get(language, 0) for language in languages] for held in rows.values()]
    shares = [[count / max(1, sum(row)) for count in row] for row in counts]
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none")
    label_rows(axes, list(rows))
    step = -(-len(languages) // (2 * _MAX_LABELS))
    is_roomy = len(languages) * max(map(len, languages)) <= 80
    names = [_shortened(name) for name in languages[::step]]
    axes.set_xticks(range(0, len(languages), step), names, rotation=0 if is_roomy else 90, size=8)
    figure.set_figheight(figure.get_figheight() + 0.06 * max(map(len, names)) * (not is_roomy))
    if len(rows) <= _MAX_LABELS and len(languages) <= 16:
        for y, row in enumerate(counts):
            for x, count in enumerate(row):
                colour = "white" if shares[y][x] > 0.6 else "black"
                axes.text(x, y, f"{count:,}", ha="center", va="center", color=colour, size=9)
    return figure


@image
def parts(counts: Mapping[str, tuple[int, int]], part: str, whole: str, unit: str) -> Figure:
    """A bar within a bar for each name."""
    figure, axes = new_figure(rows=len(counts))
    inner, outer = zip(*counts.values(), strict=True)
    axes.barh(range(len(counts)), outer, color="#D9DCE1", label=whole)
    axes.barh(range(len(counts)), inner, color=_BLUE, label=part)
    label_rows(axes, list(counts))
    axes.set_xlabel(unit)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


@image
def levels(
    cells: Mapping[str, Sequence[tuple[bool | None, int | None]]], names: Sequence[str]
) -> Figure:
    """A cell per site and level: whether it was kept (None: not judged), and the cluster."""
    figure, axes = new_figure(rows=len(cells))
    colours = {True: _BLUE, False: "#D9DCE1", None: "#FFFFFF"}
    shades = [[to_rgb(colours[kept]) for kept, _ in row] for row in cells.values()]
    is_small = len(cells) <= _MAX_LABELS
    edges = [[place - 0.5 for place in range(count + 1)] for count in (len(names), len(cells))]
    axes.pcolormesh(*edges, shades, edgecolors="white" if is_small else "none")
    for y, row in enumerate(cells.values() if is_small else ()):
        for x, (kept, cluster) in enumerate(row):
            if cluster is not None:
                colour = "white" if kept else "black"
                axes.text(x, y, str(cluster), ha="center", va="center", color=colour, size=9)
    label_rows(axes, list(cells))
    axes.set_xticks(range(len(names)), names)
    keys = [Patch(color=colours[True], label="kept"), Patch(color=colours[False], label="deleted")]
    figure.legend(handles=keys, loc="outside upper right", ncols=2, frameon=False)
    return figure


def _shortened(name: str) -> str:
    return name if len(name) <= 28 else name[:27] + "…"


def new_figure(rows: int) -> tuple[Figure, Axes]:
    figure = Figure((_WIDTH, 1.0 + 0.27 * min(rows, _MAX_LABELS)), layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def label_rows(axes: Axes, names: list[str]) -> None:
    step = -(-len(names) // _MAX_LABELS)
    shortened = [_shortened(name) for name in names]
    axes.set_yticks(range(0, len(names), step), shortened[::step])
    axes.set_ylim(len(names) - 0.5, -0.5)
