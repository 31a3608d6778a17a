"""Each column's moments and counts: what a site adds, and what the total says."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, Self

import numpy as np

from fedloom.recipe.table import Variable, numbers_in
from fedloom.tensors.exact_sums import Sums
from tasks.tables.frame import Floats, Frame
from tasks.tables.small_cells import rests_on_few, shown_tally

Difference = Literal["scale", "coding", "missing", "unlisted"]

_SHIFT = 1.5  # deviations between a site's mean and the others'
_SPREAD = 4.0  # times as wide, or as narrow
_APART = 0.75  # of a site's rows would have to change their value to be like the others'


@dataclass(frozen=True)
class Moments:
    count: float
    mean: float
    squares: float  # about the mean
    log_deviations: float  # each site's, times its rows
    varying: float  # the rows of the sites that have a deviation
    is_withheld: bool = False  # by some site, whose rows it then lacks
    is_binary: bool = False  # holds only 0 and 1

    @classmethod
    def of_sums(cls, sums: Sequence[Fraction]) -> Self:
        count, total, squares, logs, varying, withheld = sums
        mean = total / (count or 1)
        is_binary = bool(count) and abs(squares - total) <= 1e-12 * total
        about = max(float(squares - total * mean), 0.0)
        return cls(
            float(count), float(mean), about, float(logs), float(varying), withheld > 0, is_binary
        )

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / (self.count - 1)) if self.count > 1 else 0.0

    def is_rare(self, least: float) -> bool:
        """Whether it holds 0 and 1, and one of them in fewer than `least` rows."""
        ones = round(self.mean * self.count)
        return self.is_binary and 0 < min(ones, self.count - ones) < least

    def without(self, part: "Moments") -> "Moments":
        count = self.count - part.count
        shift = (self.mean - part.mean) * part.count / max(count, 1)
        between = part.count * (part.mean - self.mean) ** 2 + count * shift**2
        squares = max(self.squares - part.squares - between, 0)
        logs, varying = self.log_deviations - part.log_deviations, self.varying - part.varying
        return Moments(count, self.mean + shift, squares, logs, varying)


@dataclass(frozen=True)
class Survey:
    rows: int
    used_rows: int  # those that the moments and levels are of
    used_units: int
    missing: dict[str, int]  # among all rows
    moments: dict[str, Moments]
    levels: dict[str, Floats]  # the rows of each, and under them the units; NaN if withheld

    @classmethod
    def of_sums(cls, sums: Sums, variables: Sequence[Variable]) -> Self:
        rows, used_rows, used_units = sums["rows"].tolist()
        numbers = numbers_in(variables)
        categories = [one for one in variables if one.is_category]
        ends = np.cumsum([len(one.levels) for one in categories], dtype=int)
        return cls(
            rows,
            used_rows,
            used_units,
            {one.name: int(n) for one, n in zip(variables, sums["missing"], strict=True)},
            dict(zip(numbers, map(Moments.of_sums, sums["moments"]), strict=True)),
            {
                c.name: sums["levels"][:, e - len(c.levels) : e]
                for c, e in zip(categories, ends, strict=True)
            },
        )

    def scales(self) -> dict[str, list[float]]:
        return {name: [one.mean, one.deviation or 1.0] for name, one in self.moments.items()}

    def outline(self, least: int) -> Sums:
        """For a site to compare itself with. Counts are rounded, and rare marks left out."""
        levels = [np.nan_to_num(own[0]) for own in self.levels.values()]
        counts = np.concatenate([[self.rows], list(self.missing.values()), *levels])
        moments = [
            [0.0] * 5 if one.is_rare(least) else list(vars(one).values())[:5]
            for one in self.moments.values()
        ]
        return {"counts": (counts / least).round() * least, "moments": np.array(moments).ravel()}


def survey_sums(frame: Frame, used: Frame, least: int = 1) -> Sums:
    """`used` is a part of `frame`. Whatever would rest on fewer than `least` units is withheld."""
    numbers = [one for one in frame.variables if not one.is_category]
    categories = [one for one in frame.variables if one.is_category]
    levels = [shown_tally(used, used[one.name], len(one.levels), least) for one in categories]
    moments = [_moments(used, used[one.name], least) for one in numbers]
    return {
        "rows": np.array([len(frame), len(used), used.unit_count]),
        "missing": np.array([np.isnan(frame[one.name]).sum() for one in frame.variables], int),
        "moments": np.array([Fraction(x) for own in moments for x in own], "O").reshape(-1, 6),
        "levels": np.concatenate([np.zeros((2, 0)), *levels], axis=1),
    }


def differences(own: Survey, outline: Sums) -> Iterator[tuple[str, Difference]]:
    """The columns in which a site stands out from all others, as by another unit or coding."""
    mine = own.outline(1)["counts"]
    rest = (outline["counts"].reshape(mine.shape) - mine).clip(0)
    sizes = [1, len(own.missing), *(levels.shape[1] for levels in own.levels.values())]
    rows, missing, *levels, _ = np.split(rest, np.cumsum(sizes))
    if rows[0] < 10:
        return
    for (name, count), theirs in zip(own.missing.items(), missing, strict=True):
        if count / own.rows - theirs / rows[0] > _APART:
            yield name, "missing"
    for (name, counts), theirs in zip(own.levels.items(), levels, strict=True):
        own_rows, other_rows = counts[0].sum(), theirs.sum()
        apart = abs(counts[0] / max(own_rows, 1) - theirs / max(other_rows, 1)).sum() / 2
        if min(own_rows, other_rows) >= 10 and apart > _APART:
            yield name, "coding"
    pooled = outline["moments"].reshape(len(own.moments), 5).tolist()
    for (name, one), whole in zip(own.moments.items(), pooled, strict=True):
        if _has_other_scale(one, Moments(*whole).without(one)):
            yield name, "scale"


def _has_other_scale(own: Moments, rest: Moments) -> bool:
    if min(own.count, rest.count) < 10:
        return False
    if abs(own.mean - rest.mean) > _SHIFT * max(
        own.deviation, rest.deviation, 1e-9 * abs(own.mean)
    ):
        return True
    if own.is_binary or not own.varying or rest.varying < 1 or not rest.deviation:
        return False
    usual = rest.log_deviations / rest.varying
    # Unless the others agree among themselves, it may be one of them that stands out.
    agree = math.log(rest.deviation) - usual < math.log(2)
    gaps = (abs(math.log(own.deviation) - other) for other in (usual, math.log(rest.deviation)))
    return agree and min(gaps) > math.log(_SPREAD)


def _moments(frame: Frame, values: Floats, least: int) -> list[Fraction | float]:
    """The squares are about zero, so that they add up, and exact, so that nothing cancels."""
    if rests_on_few(frame, values, least):
        return [0, 0, 0, 0, 0, 1]
    if not (count := len(present := values[~np.isnan(values)])):
        return [0] * 6
    centre = Fraction(np.median(present[:99]))
    rest = present - float(centre)
    first, second = Fraction(rest.sum()), Fraction(float(rest @ rest))
    varying = count if (deviation := rest.std()) else 0
    squares = second + 2 * centre * first + count * centre**2
    return [count, first + count * centre, squares, varying * math.log(deviation or 1), varying, 0]
