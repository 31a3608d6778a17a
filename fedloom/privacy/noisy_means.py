"""What a noisy sum over a noisy count or another noisy sum tells of the exact figure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fedloom.privacy.budget import COUNT_WEIGHT
from fedloom.scores import SUM, UNITS, Ratio, Score
from fedloom.scores.histogram import Histogram

_Z = 1.959963984540054  # for 95%
# A count this many deviations above zero comes from no units at all once in 30,000 times.
CLEAR_OF_NOISE = 4


@dataclass(frozen=True)
class NoisyMean:
    units: float  # the noisy count, which can be negative
    total: float  # the noisy sum of the units' values, each mapped from [0, 1] to [-1, 1]
    noise: float  # its deviation. That of the count is this over COUNT_WEIGHT

    @classmethod
    def of_all(cls, parts: Sequence[Self]) -> Self:
        noise = math.hypot(*(part.noise for part in parts))
        return cls(sum(part.units for part in parts), sum(part.total for part in parts), noise)

    @property
    def is_all_noise(self) -> bool:
        return self.units < units_needed(self.noise)

    @property
    def share(self) -> float:
        return min(max((self.total / self.units + 1) / 2, 0.0), 1.0)

    def interval(self, is_sample: bool) -> tuple[float, float]:
        """For the share of these very units or, if they are a sample, of all like them."""
        count = self.units if is_sample else math.inf
        return share_interval(self.share, count, self.noise / self.units)


def noisy_figures(counted: float, totals: Mapping[Score, Any], noise: float) -> dict[str, Any]:
    """The fields of `Scores`, from a noisy count of units and each score's total or cells."""
    units, means, deviations, sums = max(counted, 1.0), {}, {}, {}
    own_sums = {}
    for score, total in totals.items():
        if isinstance(score, Ratio | Histogram):
            sums[score.name], deviations[SUM + score.name] = total, noise
            if (figure := score.figure(total)) is not None:
                means[score.name] = min(figure, 1.0) if score.percent else figure
        else:
            centred = min(max(total / units, -1.0), 1.0)
            means[score.name], own_sums[SUM + score.name] = (centred + 1) / 2 * score.ceiling, total
            deviations[score.name] = noise * _spread(centred, units, score)
    means |= own_sums | {SUM + UNITS: counted}
    return {"rows": round(units), "means": means, "deviations": deviations, "sums": sums or None}


def noise_in(means: Mapping[str, float], deviations: Mapping[str, float], score: Score) -> float:
    """Undoes `noisy_figures`, by one of its means."""
    centred, units = 2 * means[score.name] / score.ceiling - 1, max(means[SUM + UNITS], 1.0)
    return deviations[score.name] / _spread(centred, units, score)


def _spread(centred: float, units: float, score: Score) -> float:
    """Of a mean, to first order, under a noise of 1 in its total and the like in its count."""
    return math.hypot(1, centred / COUNT_WEIGHT) / units * score.ceiling / 2


def units_needed(noise: float) -> float:
    """With a smaller count, a mean could be that of no unit at all."""
    return max(CLEAR_OF_NOISE * noise / COUNT_WEIGHT, 2.0)


def share_interval(share: float, count: float, noise: float = 0.0) -> tuple[float, float]:
    """The shares under which the one observed is among the likeliest 95%.

    Without noise this is Wilson's interval, and with an infinite count Fieller's. Both go by the
    variance at each candidate and not at the estimate, so they hold at 0% and 100% too. `noise` is
    the deviation of a `NoisyMean`'s total, over its units.
    """

    def lowest(seen: float) -> float:
        """The least m in [-1, 1] with (seen - m)^2 <= Z^2 (noise^2 (1 + m^2/w^2) + (1 - m^2)/n)."""
        a = 1 - _Z**2 * ((noise / COUNT_WEIGHT) ** 2 - 1 / count)
        c = seen**2 - _Z**2 * (noise**2 + 1 / count)
        if a + 2 * seen + c <= 0:
            return -1.0
        root = math.sqrt(max(seen**2 - a * c, 0.0))
        return min(c / (seen + root) if seen > 0 else (seen - root) / a, seen)

    centred = min(max(2 * share - 1, -1.0), 1.0)
    return (1 + lowest(centred)) / 2, (1 - lowest(-centred)) / 2


def ratio_interval(
    top: float, bottom: float, noise: float, is_share: bool
) -> tuple[float, float] | None:
    """Fieller's, for sums of values in [0, 1] that each carry `noise`. None if that drowns them.

    It holds the r with (top - r bottom)^2 <= Z^2 (noise^2 (1 + r^2) + bottom r (1 -+ r)), where the
    last term is the largest variance that the units can have, for a share or for any ratio.
    """
    a = bottom**2 - _Z**2 * (noise**2 + (-bottom if is_share else bottom))
    if bottom < CLEAR_OF_NOISE * noise or a <= 0:
        return None
    top = min(max(top, 0.0), bottom if is_share else math.inf)
    middle = (top + _Z**2 / 2) * bottom / a
    arm = math.sqrt(max(middle**2 - (top**2 - (_Z * noise) ** 2) / a, 0.0))
    return max(middle - arm, 0.0), min(middle + arm, 1.0 if is_share else math.inf)
