"""Scores with 95% intervals, from the few numbers that a site lets out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from statistics import fmean, stdev
from typing import Any, Literal

import numpy as np

from fedloom.privacy.budget import CHECK, COUNT_WEIGHT, mean_bound, plan_statistics
from fedloom.privacy.noisy_means import CLEAR_OF_NOISE, NoisyMean, ratio_interval, share_interval
from fedloom.privacy.terms import Terms
from fedloom.recipe import SiteRecipe
from fedloom.scores import LOSS, SUM, UNITS, Ratio, Score
from fedloom.scores.clinical import BRIER, COUNTS, ByLabel, squared_norm
from fedloom.scores.histogram import Histogram
from fedloom.scores.job import scores_of
from server_app.outputs.label_estimates import interval_of, table_of, value_of

Scores = dict[str, Any]  # `fedloom.messages.Scores`, as metrics.jsonl holds it
Standing = Literal["better", "unclear", "worse", "no score"]

_DRAWS = 1000


@dataclass(frozen=True)
class Estimate:
    value: float
    interval: tuple[float, float] | None = None
    is_noised: bool = False

    def arms(self) -> tuple[float, float]:
        """How far the interval reaches below and above the value."""
        assert self.interval is not None
        return self.value - self.interval[0], self.interval[1] - self.value


def has(part: Scores, score: Score) -> bool:
    """Whether it adds to the score. A site without positives does, though it has no figure."""
    if isinstance(score, ByLabel):
        return COUNTS in part.get("sums", {})
    if isinstance(score, Ratio | Histogram):
        return len(part.get("sums", {}).get(score.name, ())) >= score.size
    return score.name in part["means"]


def estimate(parts: Sequence[Scores], score: Score, cautious: bool = False) -> Estimate | None:
    """Over the rows of all parts, which share no unit. None if there are none, or only noise.

    A private site tells no variance, and the largest that a loss's bound allows would hide every
    change. So the interval of a noised mean that is no share is for the very units that were
    scored, unless it is `cautious`. All others are for units like those.
    """
    parts = [part for part in parts if has(part, score) and part["rows"]]
    if not parts:
        return None
    if isinstance(score, ByLabel):
        table = table_of(parts, score)
        if (found := value_of(parts, score, table)) is None:
            return None
        return Estimate(found, interval_of(parts, score, table, found), table.noise > 0)
    if isinstance(score, Ratio | Histogram):
        return _of_sums(parts, score)
    if any(part.get("deviations") for part in parts):
        mean = NoisyMean.of_all([_noisy_mean(part, score) for part in parts])
        return _noised(mean, score.ceiling, is_sample=cautious or score.percent)
    rows, units = [part["rows"] for part in parts], sum(map(_units, parts))
    value = fmean([part["means"][score.name] for part in parts], rows)
    return _exact(score, value, _standard_error(parts, score.name, value), sum(rows), units)


def noised_check(recipe: SiteRecipe, loss: float, train_units: int) -> Estimate | None:
    """A site does not count its validation units, so the recipe's shares tell about how many."""
    data, release = recipe.data, plan_statistics(recipe, Terms()).get(CHECK)
    if release is None or recipe.privacy is None:
        return None
    ceiling, train_share = recipe.privacy.max_loss, 1 - data.validation_share - data.test_share
    units = train_units * data.validation_share / (train_share if train_share > 0 else 1)
    scores = scores_of(recipe) if recipe.eval.keep_best and not recipe.own_code() else None
    watched = {LOSS.name, recipe.eval.keep_best or LOSS.name}
    norm = squared_norm(map(scores.__getitem__, watched)) if scores else len(watched)
    noise = release.noise_multiplier * mean_bound(norm)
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


def _exact(score: Score, value: float, error: float | None, rows: float, units: float) -> Estimate:
    if score.percent and 0 <= value <= 1:
        return Estimate(value, share_interval(value, _worth(value, error, rows, units)))
    if error is None or units < 2:
        return Estimate(value)
    low, high = value - _t(units) * error, value + _t(units) * error
    return Estimate(value, (max(low, 0.0) if score.name == BRIER else low, high))


def _of_sums(parts: Sequence[Scores], score: Ratio | Histogram) -> Estimate | None:
    noise = math.hypot(*(part.get("deviations", {}).get(SUM + score.name, 0) for part in parts))
    rows, units = sum(part["rows"] for part in parts), sum(map(_units, parts))
    cells = [np.array(part["sums"][score.name]) for part in parts]
    if noise:  # then a site with public rows must count as the others do: each unit once, bounded
        scale = score.ceiling if isinstance(score, Ratio) else 1
        cells = [
            own[: score.size]
            * (1 if part.get("deviations") else _units(part) / part["rows"] / scale)
            for own, part in zip(cells, parts, strict=True)
        ]
    sums = [math.fsum(column) for column in zip(*cells, strict=False)]
    if (value := score.figure(sums[: score.size])) is None:
        return None
    if isinstance(score, Histogram):
        return _resampled(score, value, sums, noise, 1 if noise else rows / units)
    top, bottom, *products = sums
    if noise:
        interval = ratio_interval(top, bottom, noise, score.percent)
        return Estimate(min(value, interval[1]), interval, is_noised=True) if interval else None
    error = None
    if units > 1 and len(products) == 3:  # cluster-robust, by the delta method
        squares = products[0] - 2 * value * products[1] + value**2 * products[2]
        error = math.sqrt(max(squares, 0) * units / (units - 1)) / bottom
    if score.percent:  # only the rows in its denominator tell of a share
        return _exact(score, value, error, bottom, min(units, bottom * units / rows))
    return _exact(score, value, error, rows, units)


def _resampled(
    score: Histogram, value: float, sums: Sequence[float], noise: float, rows_per_unit: float
) -> Estimate | None:
    """A Bayesian bootstrap of the bins, with fresh noise, as if each unit's rows were alike.

    One made-up unit is spread over the bins, or a few rows in perfect order would leave no doubt.
    """
    counts = np.array(sums[: score.size]).reshape(-1, score.bins) / rows_per_unit
    if counts.sum(axis=1).min() < CLEAR_OF_NOISE * noise * math.sqrt(score.bins):
        return None
    chance, held, shape = np.random.default_rng(0), counts.clip(0), (_DRAWS, *counts.shape)
    draws = chance.gamma(held + 1 / score.bins, size=shape) + chance.normal(
        counts - held, noise, shape
    )
    low, high = np.percentile(score.figures(draws), [2.5, 97.5]).tolist()
    return Estimate(value, (min(low, value), max(high, value)), is_noised=noise > 0)


def _noised(mean: NoisyMean, ceiling: float, is_sample: bool) -> Estimate | None:
    if mean.is_all_noise:
        return None
    low, high = mean.interval(is_sample)
    return Estimate(ceiling * mean.share, (ceiling * low, ceiling * high), is_noised=True)


def _noisy_mean(scores: Scores, score: Score) -> NoisyMean:
    """Undoes `BoundedScores.scores`. Without its sums, the means and rows stand in for them."""
    means, name, ceiling = scores["means"], score.name, score.ceiling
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


def _worth(share: float, error: float | None, rows: float, units: float) -> float:
    """How many independent rows would tell as much about a share (Korn and Graubard, 1998)."""
    if not error or rows < 2 or units < 2:
        return units
    by_error = min(share * (1 - share) / error**2 + 1, rows)
    return max(by_error * (_t(rows) / _t(units)) ** 2, min(by_error, units))


@cache
def _t(count: float) -> float:
    from scipy.special import stdtrit  # slow to import, and the API's start needs none of this

    return float(stdtrit(count - 1, 0.975))
