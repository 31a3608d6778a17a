"""These use the system's generator, so each bound is one that chance passes under once in 1e8."""

import os
import random
import secrets

import numpy as np
import pytest
import torch
from scipy import stats

from client_app.privacy import randomness
from client_app.privacy.noisy_sums import BoundedScores, clipped_sum
from client_app.privacy.randomness import poisson_sample, with_noise
from fedloom.scores import ACCURACY, Mean


@pytest.fixture(autouse=True)
def system_generator(monkeypatch):
    monkeypatch.setattr(randomness, "os", os)
    monkeypatch.setattr(randomness, "secrets", secrets)


def test_noise_is_gaussian_independent_and_of_the_stated_deviation():
    noise = (with_noise(torch.full((3, 66_667), 5.0), 0.25).flatten() - 5) / 0.25
    assert stats.kstest(noise, "norm").pvalue > 1e-9
    assert noise.std() == pytest.approx(1, abs=0.01)
    pairs = torch.stack([noise[:100_000], noise[100_001:]])  # each pair shares a radius
    assert abs(torch.corrcoef(pairs)[0, 1]) < 0.02
    assert abs(torch.corrcoef(pairs.square())[0, 1]) < 0.02


def test_no_seed_repeats_the_noise_or_the_sample():
    def draw():
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        return with_noise(torch.zeros(8), 1.0).tolist(), poisson_sample(range(200), 0.5)

    (noise, sample), (other_noise, other_sample) = draw(), draw()
    assert noise != other_noise
    assert sample != other_sample


def test_every_member_is_sampled_by_itself_at_the_rate():
    samples = [poisson_sample(range(50), 0.1) for _ in range(4000)]
    sizes = np.array([len(sample) for sample in samples])
    assert sizes.mean() == pytest.approx(5, abs=0.21)
    assert sizes.var() == pytest.approx(4.5, abs=0.7)  # batches of a fixed size would give 0
    assert np.bincount(np.concatenate(samples).astype(int)) == pytest.approx(400, abs=135)
    assert poisson_sample("abc", 1.0) == ["a", "b", "c"]
    assert poisson_sample([], 0.5) == []


def test_only_long_vectors_are_shortened_and_broken_ones_count_as_zero():
    vectors = torch.tensor([[3.0, 4], [0.3, 0], [0, 0], [torch.nan, 1], [torch.inf, 1], [0, -1e30]])
    assert clipped_sum(vectors, 2, 1.0).tolist() == pytest.approx([0.9, -0.2])


def test_means_are_over_units_and_of_values_held_to_their_range():
    means = BoundedScores([Mean(name="x", better="lower", bound=10), ACCURACY])
    units = [([2, 4], [0.5, 0.5]), ([25], [-1]), ([torch.nan], [1]), ([1], [0.5]), ([6], None)]
    vectors = [means.vector({"x": x, "accuracy": hits}, len(x)) for x, hits in units]
    assert max(vector.norm() for vector in vectors) == pytest.approx(means.bound)

    def read(total):
        found = means.scores(total, 1.0)
        return found.rows, [found.means["x"], found.means["accuracy"]]

    total = clipped_sum(vectors, means.size, means.bound)
    assert read(total) == (5, pytest.approx([(3 + 10 + 10 + 1 + 6) / 5, 0.4]))
    assert read(torch.tensor([-3.0, 50, -50])) == (1, [10, 0])
