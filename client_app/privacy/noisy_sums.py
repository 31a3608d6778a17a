"""The Gaussian mechanism over units, and the means that are built from it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from client_app.privacy.randomness import with_noise
from fedloom.messages import Scores
from fedloom.privacy.budget import COUNT_WEIGHT, mean_bound
from fedloom.scores import SUM, UNITS


def clipped_sum(vectors: Iterable[torch.Tensor], size: int, bound: float) -> torch.Tensor:
    """The sum of one vector per unit, each scaled down to a norm of at most `bound`.

    A vector that is not finite counts as zero, since an error would tell of the unit.
    """
    total = torch.zeros(size, dtype=torch.float64)
    for vector in vectors:
        exact = vector.detach().to("cpu", torch.float64).view(size)
        norm = exact.norm().item()
        if math.isfinite(norm):
            total += exact * (bound / max(norm, bound))
    return total


def noisy_sum(
    vectors: Iterable[torch.Tensor], size: int, bound: float, noise_multiplier: float
) -> torch.Tensor:
    """Every cell is noised, so `size` must not depend on the rows."""
    return with_noise(clipped_sum(vectors, size, bound), noise_multiplier * bound)


def tally(choices: torch.Tensor, unit_sizes: Sequence[int], size: int) -> torch.Tensor:
    """How often each cell is among the rows' `choices`, in which -1 stands for none.

    A row counts once in a cell, and the rows of a unit share one row's weight. So with k choices
    a row, a unit adds a vector of norm at most sqrt(k).
    """
    rows = torch.tensor(unit_sizes, dtype=torch.long)
    weights = (1 / rows.double()).repeat_interleave(rows)[:, None].expand(choices.shape)
    cells = choices.sort(dim=1).values
    counted = cells >= 0
    counted[:, 1:] &= cells[:, 1:] != cells[:, :-1]
    return torch.zeros(size).double().index_add_(0, cells[counted], weights[counted])


def noisy_tally(
    choices: torch.Tensor, unit_sizes: Sequence[int], size: int, picks: int, noise_multiplier: float
) -> torch.Tensor:
    """Every cell is noised, whether a row chose it or not."""
    counts = tally(choices[:, :picks], unit_sizes, size)
    return with_noise(counts, noise_multiplier * math.sqrt(picks))


def commonest_label(units: Sequence[Sequence[Any]], labels: int, noise_multiplier: float) -> int:
    """Among the units' examples. With noise, the rows of a unit share one row's weight."""
    chosen = torch.tensor([row.label for unit in units for row in unit], dtype=torch.long)
    if not noise_multiplier:
        return int(chosen.bincount(minlength=labels).argmax())
    sizes = [len(unit) for unit in units]
    return int(noisy_tally(chosen[:, None], sizes, labels, 1, noise_multiplier).argmax())


@dataclass(frozen=True)
class BoundedMeans:
    """Means over units of values between 0 and their `ceilings`, through one noisy sum.

    A unit's vector is a constant, which counts the units, and its values mapped to [-1, 1].
    """

    ceilings: Sequence[float]

    @property
    def size(self) -> int:
        return 1 + len(self.ceilings)

    @property
    def bound(self) -> float:
        return mean_bound(len(self.ceilings))

    def vector(self, rows: torch.Tensor) -> torch.Tensor:
        """From one unit's values, of shape (rows, values). NaN counts as the ceiling."""
        shares = (rows.double() / torch.tensor(self.ceilings)).nan_to_num(1.0).clamp(0, 1)
        return torch.cat([torch.tensor([COUNT_WEIGHT]), 2 * shares.mean(dim=0) - 1])

    def read(self, total: torch.Tensor) -> tuple[int, list[float]]:
        """The estimated number of units, at least 1, and the estimated means."""
        units = max(total[0].item() / COUNT_WEIGHT, 1.0)
        shares = ((total[1:] / units + 1) / 2).clamp(0, 1)
        return round(units), (shares * torch.tensor(self.ceilings)).tolist()

    def deviations(self, total: torch.Tensor, noise_multiplier: float) -> list[float]:
        """Of the noise in each mean that `read` gives, to first order."""
        units = max(total[0].item() / COUNT_WEIGHT, 1.0)
        from_count = (total[1:] / units).clamp(-1, 1) / COUNT_WEIGHT
        spread = noise_multiplier * self.bound / units * (1 + from_count.square()).sqrt()
        return (spread * torch.tensor(self.ceilings) / 2).tolist()

    def scores(self, names: Sequence[str], total: torch.Tensor, noise_multiplier: float) -> Scores:
        """All of it follows from the noisy `total`."""
        count, values = self.read(total)
        sums = {SUM + name: cell for name, cell in zip(names, total[1:].tolist(), strict=True)}
        sums[SUM + UNITS] = total[0].item() / COUNT_WEIGHT
        return Scores(
            rows=count,
            means=dict(zip(names, values, strict=True)) | sums,
            deviations=dict(zip(names, self.deviations(total, noise_multiplier), strict=True)),
        )
