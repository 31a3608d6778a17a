"""The coordinator's arithmetic in private synthetic text. All of it is post-processing."""

from collections.abc import Iterable

import torch
from torch import Tensor


def total(tallies: Iterable[Tensor], size: int) -> Tensor:
    """Negatives are cut after summing: cut at each site, the noise would bias the sum upward."""
    return sum((tally.double() for tally in tallies), torch.zeros(size).double()).clamp(min=0)


def shares(counts: Tensor) -> Tensor:
    counts = counts.double().clamp(min=0)
    counts = counts if counts.any() else torch.ones_like(counts)
    return counts / counts.sum()


def quotas(counts: Tensor, size: int) -> list[int]:
    """`size` divided in proportion to `counts`, by largest remainder."""
    exact = shares(counts) * size
    whole = exact.floor()
    largest_first = (exact - whole).argsort(descending=True, stable=True)
    whole[largest_first[: size - int(whole.sum())]] += 1
    return whole.long().tolist()


def select(
    votes: Tensor, codes: Tensor, wanted: list[int], by_chance: bool, seed: int
) -> list[int]:
    """The numbers of `wanted[code]` candidates of each code, or of as many as there are.

    `by_chance`, they are drawn without replacement in proportion to their votes; otherwise those
    with the most are taken. Candidates without a vote come last, in random order.
    """
    generator = torch.Generator().manual_seed(seed)
    shuffled = torch.randperm(len(votes), generator=generator)
    claims = votes.double().clamp(min=0)[shuffled]
    if by_chance:  # Efraimidis and Spirakis: sorting by weight / Exp(1) is such a draw
        claims = claims / torch.empty_like(claims).exponential_(generator=generator)
    ranked = shuffled[claims.argsort(descending=True, stable=True)]
    chosen = [ranked[codes[ranked] == code][:count] for code, count in enumerate(wanted)]
    return torch.cat(chosen).sort().values.tolist()
