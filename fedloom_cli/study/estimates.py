"""Test scores with 95% intervals, from the few numbers that a site lets out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import Any

from scipy import stats

Scores = dict[str, Any]  # `fedloom.messages.Scores`, as metrics.jsonl holds it

_Z = 1.959963984540054


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None

    def arms(self) -> tuple[float, float]:
        """How far the interval reaches below and above the value."""
        assert self.interval is not None
        return self.value - self.interval[0], self.interval[1] - self.value


def estimate(scores: Scores, name: str, max_loss: float | None = None) -> Estimate | None:
    """`max_loss` is the bound on a private job's losses."""
    value, rows = scores["means"].get(name), scores["rows"]
    if value is None or not rows:
        return None
    if noise := scores.get("deviations", {}).get(name):
        # A private site tells no variance, so this takes the largest that its bounds allow.
        ceiling = max_loss if name == "loss" and max_loss else 1.0
        sampling = Estimate(value, _wilson(value / ceiling, rows, ceiling))
        below, above = (math.hypot(arm, _Z * noise) for arm in sampling.arms())
        return Estimate(value, (max(0.0, value - below), min(ceiling, value + above)))
    if name == "accuracy":
        return Estimate(value, _wilson(value, rows))
    error = scores.get("errors", {}).get(name)
    if error is None or rows < 2:
        return Estimate(value)
    return Estimate(value, (value - _t(rows) * error, value + _t(rows) * error))


def gain(new: Estimate, old: Estimate, direction: int) -> Estimate:
    """Newcombe's interval. It treats the two as independent, which on the same rows is cautious."""
    better, worse = (new, old) if direction > 0 else (old, new)
    value = better.value - worse.value
    if not (better.interval and worse.interval):
        return Estimate(value)
    (below, above), (other_below, other_above) = better.arms(), worse.arms()
    return Estimate(
        value, (value - math.hypot(below, other_above), value + math.hypot(above, other_below))
    )


def over_replicates(estimates: Sequence[Estimate]) -> Estimate:
    """Replicates reuse the same rows, so they add their own variation and remove none of that."""
    value = fmean(one.value for one in estimates)
    if not all(one.interval for one in estimates):
        return Estimate(value)
    count = len(estimates)
    between = _t(count) * stdev(one.value for one in estimates) / count**0.5 if count > 1 else 0
    below, above = (fmean(arms) for arms in zip(*(one.arms() for one in estimates), strict=True))
    return Estimate(value, (value - math.hypot(below, between), value + math.hypot(above, between)))


def pooled(parts: Sequence[Scores], name: str) -> Scores:
    """The mean and standard error of all parts' rows together."""
    parts = [part for part in parts if name in part["means"] and part["rows"]]
    rows = sum(part["rows"] for part in parts)
    if not rows:
        return {"rows": 0, "means": {}}
    mean = fmean([part["means"][name] for part in parts], [part["rows"] for part in parts])
    squares = 0.0
    for part in parts:
        count, error = part["rows"], part.get("errors", {}).get(name)
        if rows < 2 or (error is None and count > 1):
            return {"rows": rows, "means": {name: mean}}
        squares += count * ((count - 1) * (error or 0) ** 2 + (part["means"][name] - mean) ** 2)
    error = math.sqrt(squares / (rows - 1) / rows)
    return {"rows": rows, "means": {name: mean}, "errors": {name: error}}


def _wilson(share: float, rows: int, scale: float = 1.0) -> tuple[float, float]:
    """Unlike mean ± 2 errors, it stays honest at 0% and 100%. SciPy's takes only whole counts."""
    share, weight = min(max(share, 0.0), 1.0), _Z**2 / rows
    centre = (share + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * share * (1 - share) + weight**2 / 4) / (1 + weight)
    return scale * min(centre - reach, share), scale * max(centre + reach, share)


@cache
def _t(count: int) -> float:
    return float(stats.t.ppf(0.975, count - 1))
