"""A privacy filter: a cap that holds even if each job is chosen from the results of earlier ones.

The accountant's tight figure assumes that all noise levels and steps were fixed beforehand. Rényi
divergences of one order, itself fixed beforehand, add up without that (Feldman and Zrnic, 2021).
"""

import logging
import math
from collections.abc import Iterable
from functools import lru_cache

from fedloom.privacy.accounting import Release

_ORDERS = (1.25, 1.5, 1.75, 2, 2.5, 3, 3.5, *range(4, 64), *(2**power for power in range(6, 13)))


def filtered_epsilon(releases: Iterable[Release], cap: float, delta: float) -> float:
    """A site that keeps this within its `cap` has that guarantee, however it is asked."""
    # The order that leaves most room for Gaussian releases, whose divergence is proportional to it.
    order = max(_ORDERS, key=lambda order: (cap - _conversion(order, delta)) / order)
    total = sum(steps * _divergence(noise, rate, order) for noise, rate, steps in releases if steps)
    return total + _conversion(order, delta) if total else 0.0


def _conversion(order: float, delta: float) -> float:
    """What epsilon has beyond the divergence (Canonne, Kamath and Steinke, 2020)."""
    return math.log1p(-1 / order) - math.log(delta * order) / (order - 1)


@lru_cache(maxsize=1024)
def _divergence(noise: float, rate: float, order: float) -> float:
    import dp_accounting as dp

    logging.getLogger("absl").setLevel(logging.ERROR)  # a series that fails gives infinity
    accountant = dp.rdp.RdpAccountant([order])
    accountant.compose(dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise)))
    return float(accountant.rdp[0])
