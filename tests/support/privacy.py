"""Independent answers for the privacy tests."""

import warnings

import torch
from opacus.accountants import PRVAccountant


def prv_epsilon(releases, delta):
    """By Opacus's accountant, which shares no code with the product's."""
    accountant = PRVAccountant()
    accountant.history = [tuple(release) for release in releases]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it takes log(0) at a sample rate of 1
        return accountant.get_epsilon(delta)


def flat(tensors):
    return torch.cat([tensors[name].detach().flatten() for name in sorted(tensors)])


def moved_weights(task, seed=0):
    """Unlike LoRA's start, these give both factors a gradient."""
    generator = torch.Generator().manual_seed(seed)
    start = task.initial_weights(seed)
    return {name: 0.2 * torch.randn(w.shape, generator=generator) for name, w in start.items()}
