"""Noise and sampling from the operating system's cryptographic generator.

There is no seed to set, save or guess. torch's CPU generator keeps 32 bits of its seed, few enough
to try them all, and whoever finds the seed can subtract the noise.
"""

import math
import os
import secrets
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

Member = TypeVar("Member")


def poisson_sample(members: Sequence[Member], rate: float) -> list[Member]:
    """Takes each member with probability `rate`, whatever happens to the others."""
    taken = (_uniform(len(members)) <= rate).nonzero().flatten().tolist()
    return [members[index] for index in taken]


def deal_at_random(members: Sequence[Member], hands: int) -> list[list[Member]]:
    """Gives each member to one hand, whatever happens to the others."""
    shares: list[list[Member]] = [[] for _ in range(hands)]
    for member in members:
        secrets.choice(shares).append(member)
    return shares


def with_noise(values: torch.Tensor, deviation: float) -> torch.Tensor:
    """`values` plus Gaussian noise, in float32.

    Drawn and added in float64 and only then rounded. That fills the gaps which a floating-point
    sampler leaves between its outputs, and by which an observer could rule out inputs.
    """
    count = values.numel()
    radius, angle = _uniform(2 * math.ceil(count / 2), values.device).view(2, -1)  # Box and Muller
    radius = radius.log_().mul_(-2).sqrt_().mul_(deviation)
    angle = angle.mul_(2 * math.pi)
    noise = torch.cat([radius * angle.cos(), radius * angle.sin()])[:count]
    return noise.view(values.shape).add_(values).float()


def _uniform(count: int, device: torch.device | None = None) -> torch.Tensor:
    """Multiples of 2^-53 in (0, 1], all equally likely."""
    bits = np.frombuffer(os.urandom(8 * count), dtype=np.uint64) >> np.uint64(11)
    return torch.from_numpy(bits.view(np.int64)).to(device).add_(1).double().mul_(2.0**-53)
