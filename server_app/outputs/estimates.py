"""Scores with 95% intervals, from the few numbers that a site lets out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import Any, Literal

from fedloom.privacy.budget import CHECK, COUNT_WEIGHT, mean_bound, plan_statistics
from fedloom.privacy.noisy_means import NoisyMean, share_interval
from fedloom.privacy.terms import Terms
from fedloom.recipe import SiteRecipe
from fedloom.scores import COMMONEST, SUM, UNITS

Scores = dict[str, Any]  # `fedloom.messages.Scores`, as metrics.jsonl holds it
Standing = Literal["better", "unclear", "worse", "no score"]


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None
    is_noised: bool = False

    def arms(self) -> tuple[float, float]:
        """How far the interval reaches below and above the value."""
        assert self.interval is not None
        return self.value - self.interval[0], self.interval[1] - self.value


def direction(score: str) -> int:
    """1 if more of the score is better, and -1 if less is."""
    return -1 if score.endswith("loss") else 1


def max_loss_of(recipe: SiteRecipe) -> float | None:
    return recipe.privacy.max_loss if recipe.privacy else None


def estimate(
    parts: Sequence[Scores], name: str, max_loss: float | None = None, cautious: bool = False
) -> Estimate | None:
    """Over the rows of all parts, which share no unit. None if there are none, or only noise.

    `max_loss` is the bound on a private job's losses. A private site tells no variance, and the
    largest that this bound allows would hide every change. So a noised loss's interval is for the
    very units that were scored, unless it is `cautious`. All others are for units like those.
    """
    parts = [part for part in parts if name in part["means"] and part["rows"]]
    if not parts:
        return None
    if any(part.get("deviations") for part in parts):
        ceiling = max_loss if name == "loss" and max_loss else 1.0
        mean = NoisyMean.of_all([_noisy_mean(part, name, ceiling) for part in parts])
        return _noised(mean, ceiling, is_sample=cautious or name != "loss")
    rows, units = sum(part["rows"] for part in parts), sum(map(_units, parts))
    value = fmean([part["means"][name] for part in parts], [part["rows"] for part in parts])
    error = _standard_error(parts, name, value)
    if name in ("accuracy", COMMONEST):
        return Estimate(value, share_interval(value, _worth(value, error, rows, units)))
    if error is None:
        return Estimate(value)
    return Estimate(value, (value - _t(units) * error, value + _t(units) * error))


def noised_check(recipe: SiteRecipe, loss: float, train_units: int) -> Estimate | None:
    """A site does not count its validation units, so the recipe's shares tell about how many."""
    data, release = recipe.data, plan_statistics(recipe, Terms()).get(CHECK)
    if release is None or recipe.privacy is None:
        return None
    ceiling, train_share = recipe.privacy.max_loss, 1 - data.validation_share - data.test_share
    units = train_units * data.validation_share / (train_share if train_share > 0 else 1)
    noise = release.noise_multiplier * mean_bound(1)
    return _noised(NoisyMean(units, (2 * loss / ceiling - 1) * units, noise), ceiling, False)


def gain(new: Estimate, old: Estimate, direction: int) -> Estimate:
    """Newcombe's interval. It treats the two as independent, which on the same rows is cautious."""
    better, worse = (new, old) if direction > 0 else (old, new)
    value, is_noised = better.value - worse.value, new.is_noised or old.is_noised
    if not (better.interval and worse.interval):
        return Estimate(value, None, is_noised)
    (below, above), (other_below, other_above) = better.arms(), worse.arms()
    interval = value - math.hypot(below, other_above), value + math.hypot(above, other_below)
    return Estimate(value, interval, is_noised)


def standing(gained: Estimate | None) -> Standing:
    if gained is None:
        return "no score"
    low, high = gained.interval or (0, 0)
    return "better" if low > 0 else "worse" if high < 0 else "unclear"


def is_within_noise(gained: Estimate | None) -> bool:
    """Then its value would be that of the privacy noise, and is not shown."""
    return gained is not None and gained.is_noised and standing(gained) == "unclear"


def over_replicates(estimates: Sequence[Estimate]) -> Estimate:
    """Replicates reuse the same rows, so they add their own variation and remove none of that."""
    value = fmean(one.value for one in estimates)
    is_noised = any(one.is_noised for one in estimates)
    if not all(one.interval for one in estimates):
        return Estimate(value, None, is_noised)
    count = len(estimates)
    between = _t(count) * stdev(one.value for one in estimates) / count**0.5 if count > 1 else 0
    below, above = (fmean(arms) for arms in zip(*(one.arms() for one in estimates), strict=True))
    interval = value - math.hypot(below, between), value + math.hypot(above, between)
    return Estimate(value, interval, is_noised)


def _noised(mean: NoisyMean, ceiling: float, is_sample: bool) -> Estimate | None:
    if mean.is_all_noise:
        return None
    low, high = mean.interval(is_sample)
    return Estimate(ceiling * mean.share, (ceiling * low, ceiling * high), is_noised=True)


def _noisy_mean(scores: Scores, name: str, ceiling: float) -> NoisyMean:
    """Undoes `BoundedMeans.scores`. Without its sums, the means and rows stand in for them."""
    means = scores["means"]
    centred = 2 * min(means[name] / ceiling, 1) - 1
    units = means.get(SUM + UNITS, _units(scores))
    deviation = 2 * scores.get("deviations", {}).get(name, 0) / ceiling
    noise = deviation * max(units, 1) / math.hypot(1, centred / COUNT_WEIGHT)
    return NoisyMean(units, means.get(SUM + name, centred * units), noise)


def _units(scores: Scores) -> int:
    return max(round(scores.get("errors", {}).get(UNITS, scores["rows"])), 1)


def _standard_error(parts: Sequence[Scores], name: str, mean: float) -> float | None:
    """Cluster-robust, like the parts' own. It is exact if a part's units are of one size."""
    squares, all_units = 0.0, sum(map(_units, parts))
    for part in parts:
        units, error = _units(part), part.get("errors", {}).get(name)
        if all_units < 2 or (error is None and units > 1):
            return None
        spread = (units - 1) * (error or 0) ** 2 + (part["means"][name] - mean) ** 2
        squares += part["rows"] ** 2 / units * spread
    return math.sqrt(squares * all_units / (all_units - 1)) / sum(part["rows"] for part in parts)


def _worth(share: float, error: float | None, rows: int, units: int) -> float:
    """How many independent rows would tell as much about a share (Korn and Graubard, 1998)."""
    if not error or rows < 2 or units < 2:
        return units
    by_error = min(share * (1 - share) / error**2 + 1, rows)
    return max(by_error * (_t(rows) / _t(units)) ** 2, min(by_error, units))


@cache
def _t(count: int) -> float:
    from scipy.special import stdtrit  # slow to import, and the API's start needs none of this

    return float(stdtrit(count - 1, 0.975))
