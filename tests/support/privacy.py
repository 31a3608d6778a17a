"""Independent answers for the privacy tests."""

import warnings
from collections import Counter

import torch
from opacus.accountants import PRVAccountant

from client_app.store.ledger import read_ledgers
from fedloom.storage.site_folder import SiteFolder

# One setting for most tests, since each new one takes a second to calibrate.
PRIVATE = (
    "privacy.epsilon=2",
    "privacy.sample_rate=0.2",
    "method.name=fedavg",
    "method.rounds=2",
    "partition.sites=2",
)


def ledger_of(folder, data="default"):
    store = SiteFolder(folder).store
    return read_ledgers(store).get(data, []) if store.exists() else []


def releases_in(events):
    return [event.release for event in events]


def prv_epsilon(releases, delta):
    """By Opacus's accountant, which shares no code with the product's."""
    accountant = PRVAccountant()
    steps = Counter()
    for noise, rate, count in releases:
        steps[noise, rate] += count
    accountant.history = [(*kind, count) for kind, count in steps.items()]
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
