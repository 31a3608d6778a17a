"""A site's share of a cohort's noise: exact discrete Gaussians, on sums that are whole numbers."""

import math

import torch

# A discrete Gaussian this much wider is a continuous one that has been rounded at random, to within
# exp(-2 pi^2 8^2) (Peikert, 2010). So is a sum of them, and the ledger can count them as Gaussians.
_SMOOTHING = 8.0


def with_discrete_noise(exact: torch.Tensor, noise_multiplier: float, bound: float) -> torch.Tensor:
    """`exact` is a rounded sum, to which one unit added at most `bound` before it was rounded."""
    import opendp.prelude as dp

    dp.enable_features("contrib")
    deviation = noise_multiplier * (bound + math.sqrt(exact.numel())) + _SMOOTHING
    integers = dp.vector_domain(dp.atom_domain(T="i64"))
    noised = dp.m.make_gaussian(integers, dp.l2_distance(T="f64"), deviation)
    return torch.tensor(noised(exact.flatten().tolist()), dtype=torch.long).view(exact.shape)
