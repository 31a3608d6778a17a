"""Turns a drawing into an image inside a page, in which users' text stays text."""

import base64
import io
import re
import warnings
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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


def embedded(draw: Callable[Concatenate[Axes, _P], None]) -> Callable[_P, str]:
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
