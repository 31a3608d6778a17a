"""Attacks DP-SGD and shared noise with canaries, for a lower bound on their real epsilon.

    python benchmarks/canary_audit.py

Each canary is a row whose gradient is ten times the clip norm, along a coordinate of its own. Half
of them are trained on, by the product's calibration, sampling, clipping and noise. The attacker
sees every step's gradient and tells the halves apart by their likelihood ratio. Its threshold is
chosen on one run and judged on another, with Clopper-Pearson bounds that hold with 95% confidence.

For shared noise, each canary votes for a candidate of its own. The attacker sees the sum of the
votes, less the noise of the sites that are not honest.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.stats import beta

from client_app.privacy.dp_sgd import DpSgd
from client_app.privacy.shared_noise import with_discrete_noise
from fedloom.masking.cohort import Cohort
from fedloom.masking.fixed_point import WIDE_SCALE, whole_numbers
from fedloom.messages.masking import Statement, Update
from fedloom.privacy.accounting import Release, gaussian_noise
from fedloom.privacy.budget import TRAINING, plan_budget
from fedloom.privacy.terms import Terms
from fedloom.recipe.loading import load_recipe

DELTA = 1e-5
_CANARIES_AT_ONCE = 2000  # a per-example gradient is as long as there are canaries

Array = NDArray[Any]


@dataclass(frozen=True)
class Canary:
    coordinate: int
    length: int = 1
    truncated: bool = False
    language: str | None = None


class CanaryTask:
    def __init__(self) -> None:
        self.network = torch.nn.Linear(_CANARIES_AT_ONCE, 1, bias=False)

    def packs(self) -> bool:
        return False

    def losses(self, canaries: list[Canary]) -> torch.Tensor:
        inputs = torch.zeros(len(canaries), _CANARIES_AT_ONCE)
        inputs[range(len(canaries)), [canary.coordinate for canary in canaries]] = 10.0
        return torch.flatten(self.network(inputs))


def calibrated(epsilon: float) -> Release:
    """With a declared size and public held-out rows, training gets the whole epsilon."""
    settings = [f"privacy.epsilon={epsilon}", f"privacy.delta={DELTA}", "privacy.sample_rate=0.1"]
    recipe = load_recipe("multilingual", [*settings, "method.rounds=4", "train.steps=5"])
    terms = Terms(declared_size=1, public_splits=["validation", "test"])
    return plan_budget(recipe, terms).releases[TRAINING]


def attack(release: Release, canaries: int) -> Array:
    """Log-likelihood ratios, in a row for canaries left out and a row for those trained on."""
    noise, rate, _ = release
    task: Any = CanaryTask()
    weight = task.network.weight
    trained_on = [[Canary(coordinate)] for coordinate in range(1, _CANARIES_AT_ONCE, 2)]
    scores = torch.zeros(canaries // _CANARIES_AT_ONCE, _CANARIES_AT_ONCE, dtype=torch.float64)
    for run in scores:
        for _ in DpSgd(trained_on, release, 1.0, 1).gradients(task, {"weight": weight}, 256):
            seen, weight.grad = weight.grad[0].double(), None
            run += torch.log1p(rate * torch.expm1((2 * seen - 1) / (2 * noise**2)))
    return scores.view(-1, 2).T.numpy()


def bounds(scores: Array, thresholds: Array) -> Array:
    """The least epsilon that allows the attacker's hits and false alarms at each threshold."""
    trials = scores.shape[1]
    alarms, hits = (trials - np.searchsorted(np.sort(row), thresholds) for row in scores)
    least_hits = np.nan_to_num(beta.ppf(0.025, hits, trials - hits + 1))
    most_alarms = np.nan_to_num(beta.ppf(0.975, alarms + 1, trials - alarms), nan=1.0)
    return np.asarray(np.log(np.maximum((least_hits - DELTA) / most_alarms, 1.0)))


def lower_bound(release: Release, canaries: int) -> float:
    return _judged(lambda: attack(release, canaries), canaries)


def of_shared_noise(epsilon: float, sites: int, honest: int, canaries: int) -> float:
    """Each of the `sites` counts on all others, and only so many are `honest`."""
    noise = gaussian_noise(epsilon, DELTA)
    update = Update(layout="", narrow=0, wide=canaries, size=1, is_new=True, noise=noise)
    statement = Statement(own_key="", round_key="", start="", update=update, needs_all=False)
    share = Cohort(dict.fromkeys(map(str, range(sites)), statement), "equal").noise_share
    [votes] = whole_numbers({"votes": torch.arange(canaries) % 2}, 1 / sites).values()

    def summed() -> Array:
        own = (votes * (site == 0) for site in range(honest))
        total = torch.stack([with_discrete_noise(one, share, WIDE_SCALE / sites) for one in own])
        return total.sum(dim=0).view(-1, 2).T.numpy()

    return _judged(summed, canaries)


def _judged(run: Callable[[], Array], canaries: int) -> float:
    rehearsal = run()
    thresholds = np.quantile(rehearsal[0], 1 - np.geomspace(0.5, 10 / canaries, 40))
    best = thresholds[[bounds(rehearsal, thresholds).argmax()]]
    return float(bounds(run(), best)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epsilon", type=float, default=1.0)
    parser.add_argument("--canaries", type=int, default=200_000)
    arguments = parser.parse_args()
    if arguments.canaries < _CANARIES_AT_ONCE:
        parser.error(f"--canaries must be at least {_CANARIES_AT_ONCE}")

    torch.set_num_threads(1)
    honest = calibrated(arguments.epsilon)
    cut = honest._replace(noise_multiplier=honest.noise_multiplier / 10)
    for name, release in (("As calibrated", honest), ("Noise cut to a tenth", cut)):
        print(
            f"{name}: claimed epsilon {arguments.epsilon:g}, noise {release.noise_multiplier:.4g}, "
            f"lower bound {lower_bound(release, arguments.canaries):.2f}"
        )
    for honest_sites in (8, 1):
        bound = of_shared_noise(arguments.epsilon, 8, honest_sites, arguments.canaries)
        print(f"Noise shared by 8 sites, {honest_sites} of them honest: lower bound {bound:.2f}")


if __name__ == "__main__":
    main()
