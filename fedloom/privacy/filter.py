"""A privacy filter: a cap that holds even if each job is chosen from the results of earlier ones.

The accountant's tight figure assumes that all noise levels and steps were fixed beforehand. Rényi
divergences of one order, itself fixed beforehand, add up without that (Feldman and Zrnic, 2021).
"""

import logging
import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

from fedloom.privacy.accounting import Release

_ORDERS = (1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, *range(4, 16), *(round(16 * 1.3**n) for n in range(18)))


def order_for(releases: Sequence[Release], cap: float, delta: float) -> float:
    """About the one under which a cap has room for most jobs like this.

    A high order would shut out every later job with less noise, so a lower one is worth some room.
    """

    def room(order: float) -> float:
        return (cap - _conversion(order, delta)) / max(_total(releases, order), 1e-300)

    best = max(map(room, _ORDERS))
    return next(order for order in _ORDERS if room(order) >= best - 0.1 * abs(best))


def filtered_epsilon(releases: Iterable[Release], order: float, delta: float) -> float:
    """A site that keeps this within a cap has that guarantee, however it is asked."""
    return _total(releases, order) + _conversion(order, delta)


def _total(releases: Iterable[Release], order: float) -> float:
    return sum(steps * _divergence(noise, rate, order) for noise, rate, steps in releases if steps)


def _conversion(order: float, delta: float) -> float:
    """What epsilon has beyond the divergence (Canonne, Kamath and Steinke, 2020)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


@lru_cache(maxsize=4096)
def _divergence(noise: float, rate: float, order: float) -> float:
    import dp_accounting as dp

    logging.getLogger("absl").setLevel(logging.ERROR)  # a series that fails gives infinity
    accountant = dp.rdp.RdpAccountant([order])
    accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)))
    return float(accountant.rdp[0])
