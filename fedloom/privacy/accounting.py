"""From what was released to epsilon, and from a wanted epsilon back to noise.

Adjacency is adding or removing one unit throughout. The libraries are imported on first use, as
they take seconds and a job without privacy never needs them.
"""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

from fedloom.errors import InputError

# Below this the accountant takes minutes, for an epsilon in the hundreds.
MIN_NOISE = 0.2
_MAX_NOISE = 1e6


class Release(NamedTuple):
    """`steps` sums with Gaussian noise, each over a Poisson sample of the units."""

    noise_multiplier: float  # the noise's deviation over the sum's sensitivity; 0: not private
    sample_rate: float = 1.0
    steps: int = 1


def epsilon_of(releases: Iterable[Release], delta: float) -> float:
    """An upper bound on the epsilon of all releases together; infinite if one had no noise."""
    steps: Counter[tuple[float, float]] = Counter()
    for release in releases:
        steps[release.noise_multiplier, release.sample_rate] += release.steps
    merged = tuple(Release(*kind, count) for kind, count in sorted(steps.items()) if count)
    if any(release.noise_multiplier == 0 for release in merged):
        return math.inf
    return _composed(merged, delta) if merged else 0.0


@lru_cache(maxsize=64)
def gaussian_noise(epsilon: float, delta: float) -> float:
    """The least noise multiplier for one plain release (Balle and Wang, 2018)."""
    from dp_accounting import get_sigma_gaussian

    return float(get_sigma_gaussian(epsilon, delta))


def calibrate(
    epsilon: float, delta: float, sample_rate: float, steps: int, beside: Iterable[Release] = ()
) -> float:
    """The noise multiplier with which `steps` steps and the releases `beside` cost `epsilon`."""
    others = list(beside)

    def excess(noise: float) -> float:
        spent = epsilon_of([Release(noise, sample_rate, steps), *others], delta)
        return math.log(max(spent, 1e-12) / epsilon)

    noise = round_up(_root(excess))
    while excess(noise) > 0:  # the root is only approximate
        noise = round_up(noise * 1.001)
    return noise


def round_up(noise: float) -> float:
    """To four digits, so that a ledger shows the very number that was used."""
    digits = 3 - math.floor(math.log10(noise))
    return round(math.ceil(noise * 10.0**digits - 1e-9) / 10.0**digits, digits)


def _root(excess: Callable[[float], float]) -> float:
    """Where a falling function crosses zero, searched from 1 since small noise is slow to try."""
    from scipy.optimize import brentq

    low = high = 1.0
    while excess(high) > 0:
        low, high = high, high * 3
        if high > _MAX_NOISE:
            raise InputError(
                "No amount of noise reaches privacy.epsilon at this privacy.delta. Raise either."
            )
    while excess(low) <= 0:
        if low == MIN_NOISE:
            return MIN_NOISE
        low, high = max(low / 1.5, MIN_NOISE), low
    return float(brentq(excess, low, high, rtol=3e-4))


@lru_cache(maxsize=1024)
def _composed(releases: tuple[Release, ...], delta: float) -> float:
    import dp_accounting as dp

    # Plain Gaussian releases compose exactly, into one.
    precision = sum(r.steps / r.noise_multiplier**2 for r in releases if r.sample_rate == 1)
    sampled = [release for release in releases if release.sample_rate < 1]
    if not sampled:
        return float(dp.get_epsilon_gaussian(precision**-0.5, delta))
    parts = [*sampled, Release(precision**-0.5)] if precision else sampled

    try:
        grid = _grid(sampled, precision)
        losses = [_privacy_loss(release, grid) for release in parts]
        epsilon = float(reduce(lambda a, b: a.compose(b), losses).get_epsilon_for_delta(delta))
    except (ArithmeticError, MemoryError, ValueError):
        epsilon = math.inf
    if math.isfinite(epsilon):
        return epsilon

    # Looser but as safe, and it works where the other's tails are cut: at a very small delta.
    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each order that it skips
    accountant = dp.rdp.RdpAccountant()
    for noise, rate, steps in parts:
        accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)), steps)
    return float(accountant.get_epsilon(delta))


def _privacy_loss(release: Release, grid: float) -> Any:
    step = _privacy_loss_of_step(release.noise_multiplier, release.sample_rate, grid)
    return step.self_compose(release.steps) if release.steps > 1 else step


@lru_cache(maxsize=32)  # the slow part, and the same in every round of a job
def _privacy_loss_of_step(noise: float, rate: float, grid: float) -> Any:
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    return from_gaussian_mechanism(noise, sampling_prob=rate, value_discretization_interval=grid)


def _grid(sampled: list[Release], precision: float) -> float:
    """A spacing of privacy losses that is fine beside a typical step's loss.

    The accountant rounds against us, so a coarse grid overstates epsilon and never understates it.
    """
    variance = precision + sum(
        steps * rate**2 * math.expm1(min(noise**-2, 4)) for noise, rate, steps in sampled
    )
    typical = math.sqrt(variance / sum(release.steps for release in sampled))
    return 2.0 ** min(max(round(math.log2(typical / 20)), -13), -7)
