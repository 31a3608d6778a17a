"""The kinds of plot that pages are made of. Each is returned as an image for a `Section`."""

import base64
import io
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Concatenate, ParamSpec

import matplotlib.style
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from fedloom.scores import Score

Pair = tuple[float, float]

# Okabe and Ito's palette, which colour-blind readers can tell apart.
BLUE, ORANGE, RED, GREY, PALE = "#0072B2", "#E69F00", "#D55E00", "#8A8F98", "#D9DCE1"
SERIES = (BLUE, ORANGE, "#009E73", "#CC79A7", "#56B4E9", RED, "#000000", GREY)
_MARKERS = "os^Dv<>P"
_STANDINGS = {"better": (BLUE, "o"), "unclear": (GREY, "s"), "worse": (RED, "v")}
_BLUES = matplotlib.colormaps["Blues"]
_MAX_LABELS = 30
_STYLE = {
    "text.parse_math": False,  # a site may be called $x^$
    "svg.fonttype": "none",  # the browser has fonts for every script
    "svg.hashsalt": "fedloom",  # the same job, the same page
    "axes.spines.top": False,
    "axes.spines.right": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
}
# One of these in a label, and a browser would show nothing of the plot.
_NOT_IN_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")

_P = ParamSpec("_P")


def _embedded(draw: Callable[Concatenate[Axes, _P], None]) -> Callable[_P, str]:
    """Gives `draw` its axes, and returns what it drew as a data address."""

    def as_address(*args: _P.args, **kwargs: _P.kwargs) -> str:
        svg = io.StringIO()
        with matplotlib.style.context(_STYLE, after_reset=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = Figure((8, 3.8), layout="constrained")
            draw(figure.subplots(), *args, **kwargs)
            figure.savefig(svg, format="svg", metadata={"Date": None})
        content = _NOT_IN_XML.sub("\N{REPLACEMENT CHARACTER}", svg.getvalue())
        return "data:image/svg+xml;base64," + base64.b64encode(content.encode()).decode()

    return as_address


@_embedded
def changes(axes: Axes, pairs: Mapping[str, Pair], score: Score, ends: Sequence[str]) -> None:
    """A line for each name, between the two `ends`."""
    rows, (before, after) = range(len(pairs)), zip(*pairs.values(), strict=True)
    axes.hlines(rows, before, after, color=GREY, zorder=1)
    first = axes.scatter(before, rows, s=90, facecolor="white", edgecolor=GREY, linewidth=1.5)
    _legend(axes, {ends[0]: first, ends[1]: axes.scatter(after, rows, color=BLUE)})
    _name_rows(axes, pairs, _scale(axes.xaxis, score))


@_embedded
def intervals(
    axes: Axes, found: Sequence[tuple[str, str, float | None, Pair]], score: Score
) -> None:
    """A row for each name, with its standing, its value if one may be shown, and its interval."""
    axes.axvline(0, color="black", linewidth=0.8)
    marks = {}
    for standing, (colour, marker) in _STANDINGS.items():
        if mine := [(row, *one[2:]) for row, one in enumerate(found) if one[1] == standing]:
            rows, values, ends = zip(*mine, strict=True)
            axes.hlines(rows, *zip(*ends, strict=True), color=colour, alpha=0.6)
            marks[standing] = axes.scatter(values, rows, s=22, color=colour, marker=marker)
    _legend(axes, marks)
    _name_rows(axes, [name for name, *_ in found], f"gain in test {score}")
    if score.percent:
        axes.xaxis.set_major_formatter(PercentFormatter(1, symbol=" points"))


@_embedded
def side_by_side(
    axes: Axes,
    rows: Sequence[tuple[str, Sequence[tuple[float, Pair | None] | None]]],
    ways: Sequence[str],
    score: Score,
) -> None:
    """For each name, a value with its interval for each of three `ways`. The middle stands out."""
    marks = {}
    for index, (way, colour) in enumerate(zip(ways, (ORANGE, BLUE, GREY), strict=True)):
        own = [
            (n + 0.24 * (index - 1), *one) for n, (_, row) in enumerate(rows) if (one := row[index])
        ]
        for height, value, interval in own:
            axes.hlines(height, *interval or (value, value), color=colour, alpha=0.6)
        heights, values = [one[0] for one in own], [one[1] for one in own]
        marks[way] = axes.scatter(values, heights, s=24, color=colour, marker=_MARKERS[index])
    _legend(axes, marks)
    _name_rows(axes, [name for name, _ in rows], _scale(axes.xaxis, score), inches=0.42)


@_embedded
def forest(axes: Axes, found: Sequence[Any], measure: str, are_logs: bool) -> None:
    """A row for each name, with its value and the two ends of its interval, which may be None."""
    names, *columns = zip(*found, strict=True)
    values, *ends = np.array(columns, float)
    if are_logs:
        values, *ends = np.exp(np.clip([values, *ends], -30, 30))
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        is_narrow = np.nanmax([values, *ends]) < 100 * np.nanmin([values, *ends])
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if is_narrow else (1,)))
        axes.xaxis.set_minor_formatter(NullFormatter())
    axes.axvline(int(are_logs), color="black", linewidth=0.8)
    axes.hlines(range(len(names)), *ends, color=BLUE)
    axes.scatter(values, range(len(names)), s=26, color=BLUE, marker="s")
    _name_rows(axes, names, measure, most=len(names))


@_embedded
def survival(axes: Axes, by_name: Mapping[str, Sequence[Mapping[str, float]]], along: str) -> None:
    """Steps down from 1, each in the band of its interval if it has one."""
    lines = {}
    for index, (name, curve) in enumerate(by_name.items()):
        times, colour = [0, *(point["time"] for point in curve)], _series(index)["color"]
        keys = ("survival", "ci_low", "ci_high")
        shares, low, high = ([1, *(p.get(key, p["survival"]) for p in curve)] for key in keys)
        [lines[name]] = axes.step(times, shares, where="post", color=colour)
        axes.fill_between(times, low, high, step="post", color=colour, alpha=0.15, linewidth=0)
    axes.set(xlabel=along, ylabel="without the event", ylim=(0, 1.02), xlim=(0, None))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid()
    _legend(axes, lines, beside=True)


@_embedded
def counts(axes: Axes, by_name: Mapping[str, int | None], unit: str) -> None:
    """A bar for each name, or the word that it is hidden."""
    bars = axes.barh(range(len(by_name)), [n or 0 for n in by_name.values()], color=BLUE)
    labels = ["hidden" if n is None else f"{n:,}" for n in by_name.values()]
    axes.bar_label(bars, labels, padding=3, size=9)
    _name_rows(axes, by_name, unit)


@_embedded
def dots(axes: Axes, values: Mapping[str, Sequence[float]], score: Score) -> None:
    """A row of dots for each name, and a bar at their mean."""
    for row, own in enumerate(values.values()):
        # Steps of the golden ratio spread the dots evenly, and alike in every rebuild.
        heights = [row + 0.6 * ((0.5 + 0.618 * n) % 1 - 0.5) for n in range(len(own))]
        axes.scatter(own, heights, s=14, color=_series(row)["color"], alpha=0.6, linewidths=0)
        axes.vlines(fmean(own), row - 0.4, row + 0.4, color="black")
    _name_rows(axes, values, _scale(axes.xaxis, score), inches=0.43)


@_embedded
def parts(axes: Axes, counts: Mapping[str, Pair], unit: str, names: Sequence[str]) -> None:
    """A bar within a bar for each name."""
    rows, (inner, outer) = range(len(counts)), zip(*counts.values(), strict=True)
    whole, part = axes.barh(rows, outer, color=PALE), axes.barh(rows, inner, color=BLUE)
    _legend(axes, {names[0]: part[0], names[1]: whole[0]})
    _name_rows(axes, counts, unit)


@_embedded
def curves(
    axes: Axes, by_name: Mapping[str, Mapping[int, float]], measure: str, along: str = "round"
) -> None:
    """They have no names if there are more of them than colours."""
    is_named, lines = len(by_name) <= len(SERIES), {}
    for index, (name, curve) in enumerate(by_name.items()):
        style = _series(index) if is_named else {"color": BLUE, "marker": ".", "alpha": 0.35}
        every = max(1, len(curve) // 25)
        [lines[name]] = axes.plot(list(curve), list(curve.values()), ms=4, markevery=every, **style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(xlabel=f"after {along}", ylabel=measure)
    axes.grid()
    _legend(axes, lines if is_named else {}, beside=True)


@_embedded
def in_a_square(
    axes: Axes, by_name: Mapping[str, Any], x: str, y: str, marked: bool = False
) -> None:
    """Lines between shares, each as its x and y values, beside the diagonal."""
    axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.8, linestyle="--")
    lines = {}
    for index, (name, points) in enumerate(by_name.items()):
        style = _series(index) | ({"ms": 4} if marked else {"marker": ""})
        [lines[name]] = axes.plot(*points, linewidth=1.3, zorder=3 - index / 100, **style)
    axes.set(xlabel=x, ylabel=y, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), aspect="equal")
    axes.figure.figure.set_figheight(4.4)
    axes.grid()
    axes.legend(lines.values(), _short(lines), loc="upper left", bbox_to_anchor=(1.02, 1))


@_embedded
def clouds(axes: Axes, points: Mapping[str, Sequence[Pair]], score: Score, x: str, y: str) -> None:
    """Small marks for each name, and a large one at their mean. Lines cross at the first name's."""
    marks = {}
    for index, (name, own) in enumerate(points.items()):
        xs, ys = zip(*own, strict=True)
        axes.plot(xs, ys, ls="none", ms=4, alpha=0.35, markeredgewidth=0, **_series(index))
        mean = fmean(xs), fmean(ys)
        [marks[name]] = axes.plot(*mean, ls="none", ms=11, mec="white", zorder=3, **_series(index))
        if index == 0:
            axes.axvline(mean[0], color=GREY, linewidth=0.8, linestyle="--", zorder=0)
            axes.axhline(mean[1], color=GREY, linewidth=0.8, linestyle="--", zorder=0)
    axes.set(xlabel=x, ylabel=y)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_inverted(score.sign < 0)  # so that better is always up and to the right
        _scale(axis, score)
    _legend(axes, marks, beside=True)


@_embedded
def grid(
    axes: Axes,
    cells: Mapping[str, Sequence[tuple[str, str]]],
    columns: Sequence[str] | str,
    key: Mapping[str, str],
) -> None:
    """A cell is a name in `key` or a colour, and a text. One word for `columns` numbers them."""
    colours = [[to_rgb(key.get(kind, kind)) for kind, _ in row] for row in cells.values()]
    height, width = len(colours), len(colours[0])
    is_small = height <= _MAX_LABELS and width <= 2 * _MAX_LABELS
    edges = [x + 0.5 for x in range(width + 1)], [y - 0.5 for y in range(height + 1)]
    axes.pcolormesh(*edges, colours, ec="white" if is_small else "none", rasterized=not is_small)
    for y, row in enumerate(cells.values() if is_small and width <= 16 else ()):
        for x, (_, text) in enumerate(row):
            ink = "white" if fmean(colours[y][x]) < 0.55 else "black"
            axes.text(x + 1, y, text, ha="center", va="center", color=ink, size=9)
    seen = {kind for row in cells.values() for kind, _ in row}
    _legend(axes, {kind: Patch(color=colour) for kind, colour in key.items() if kind in seen})
    if isinstance(columns, str):
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        _name_rows(axes, cells, columns)
    else:
        step, longest = -(-width // (2 * _MAX_LABELS)), max(map(len, _short(columns)))
        is_upright = width * longest > 80
        places, names = range(1, width + 1, step), _short(columns)[::step]
        axes.set_xticks(places, names, rotation=90 * is_upright, size=9)
        _name_rows(axes, cells, "", margin=1 + 0.07 * longest * is_upright)
    axes.grid(False)


def shares(counts: Mapping[str, Mapping[str, int]]) -> str:
    """A grid of counts, each shaded by its share of its row."""
    columns, cells = sorted({column for own in counts.values() for column in own}), {}
    for name, own in counts.items():
        row, total = [own.get(column, 0) for column in columns], max(1, sum(own.values()))
        cells[name] = [(to_hex(_BLUES(count / total)), f"{count:,}") for count in row]
    return grid(cells, columns, {})


def _scale(axis: Axis, score: Score) -> str:
    """Marks the axis in the score's format, and returns a label for it."""
    if score.percent:
        axis.set_major_formatter(PercentFormatter(1))
    return f"{score.title} ({score.better} is better)"


def _series(index: int) -> dict[str, Any]:
    """When the colours run out, they come again with other shapes."""
    turn, place = divmod(index, len(SERIES))
    return {"color": SERIES[place], "marker": _MARKERS[(index + turn) % len(_MARKERS)]}


def _legend(axes: Axes, marks: Mapping[str, Artist], beside: bool = False) -> None:
    handles, names = marks.values(), _short(marks)
    if marks and beside:
        axes.figure.legend(handles, names, loc="outside right upper")
    elif marks:
        axes.figure.legend(handles, names, loc="outside upper right", ncols=len(marks))


def _name_rows(
    axes: Axes,
    rows: Iterable[str],
    xlabel: str,
    inches: float = 0.27,
    margin: float = 1,
    most: int = _MAX_LABELS,
) -> None:
    names = _short(rows)
    step = -(-len(names) // most)
    axes.set_yticks(range(0, len(names), step), names[::step])
    axes.set(xlabel=xlabel, ylim=(len(names) - 0.5, -0.5))
    axes.grid(axis="x")
    axes.figure.figure.set_figheight(margin + inches * min(len(names), most))


def _short(names: Iterable[str]) -> list[str]:
    return [name if len(name) <= 28 else name[:27] + "…" for name in names]
