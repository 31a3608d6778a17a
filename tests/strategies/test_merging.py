"""Every rule is held against the dense weighted sum, by its products and never its factors."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from fedloom.tensors.lora import at_rank
from strategies.merging import MERGES
from tests.support.tiny import products, random_adapter

A, B = "layer0.lora_A.weight", "layer0.lora_B.weight"
RANK = 3
CLOSE = {"atol": 2e-5, "rtol": 1e-4}


@st.composite
def federations(draw, mixed_ranks=True):
    """Adapters and their weights. One site always has the full rank."""
    ranks = [RANK, *draw(st.lists(st.integers(1 if mixed_ranks else RANK, RANK), max_size=4))]
    sizes = [draw(st.integers(1, 20)) for _ in ranks]
    seed = draw(st.integers(0, 1000))
    adapters = [random_adapter(seed + site, rank) for site, rank in enumerate(ranks)]
    return adapters, [size / sum(sizes) for size in sizes]


def dense_mean(adapters, weights):
    dense = [products(adapter) for adapter in adapters]
    return {k: sum(w * d[k] for d, w in zip(dense, weights, strict=True)) for k in dense[0]}


def distance(dense, adapter):
    merged = products(adapter)
    missed = sum((dense[name] - merged[name]).square().sum() for name in dense)
    return math.sqrt(missed / sum(matrix.square().sum() for matrix in dense.values()))


def with_shared_a(adapters):
    shared = {name: a for name, a in adapters[0].items() if "lora_A" in name}
    return [adapter | at_rank(shared, len(adapter[A])) for adapter in adapters]


@given(federations())
def test_svd_is_the_truncated_dense_svd(federation):
    dense = dense_mean(*federation)
    merged = MERGES["svd"](*federation, RANK)
    for name, matrix in dense.items():
        u, s, vt = np.linalg.svd(matrix.numpy(), full_matrices=False)
        best = torch.tensor(u[:, :RANK] * s[:RANK] @ vt[:RANK])
        assert_close(products(merged.adapter)[name], best, atol=2e-4, rtol=1e-3)
    assert merged.error == pytest.approx(distance(dense, merged.adapter), abs=1e-5)


@given(federations())
def test_svd_is_exact_when_the_rank_holds_every_site(federation):
    merged = MERGES["svd"](*federation, 15)  # also wider than the layers themselves
    assert_close(products(merged.adapter), dense_mean(*federation), **CLOSE)
    assert merged.adapter[A].shape == (15, 6)
    assert merged.error == 0


@given(federations())
def test_average_reports_its_distance_from_the_dense_mean(federation):
    merged = MERGES["average"](*federation, RANK)
    expected = distance(dense_mean(*federation), merged.adapter)
    assert merged.error == pytest.approx(expected, abs=1e-5)


@given(federations(mixed_ranks=False))
def test_average_misses_the_dense_mean_by_the_covariance_of_the_factors(federation):
    mean = MERGES["average"](*federation, RANK).adapter
    drifts = [{name: adapter[name] - mean[name] for name in mean} for adapter in federation[0]]
    covariance = dense_mean(drifts, federation[1])
    completed = {name: product + covariance[name] for name, product in products(mean).items()}
    assert_close(completed, dense_mean(*federation), **CLOSE)


@pytest.mark.parametrize("rule", ["average", "frozen-a", "svd", "fedsvd"])
@given(federation=federations(mixed_ranks=False))
def test_every_global_rule_is_exact_when_sites_share_a(rule, federation):
    adapters, weights = with_shared_a(federation[0]), federation[1]
    merged = MERGES[rule](adapters, weights, RANK)
    assert_close(products(merged.adapter), dense_mean(adapters, weights), **CLOSE)
    assert merged.error < 1e-5


@given(federations())
def test_frozen_a_is_exact_with_mixed_ranks_and_leaves_a_untouched(federation):
    adapters, weights = with_shared_a(federation[0]), federation[1]
    merged = MERGES["frozen-a"](adapters, weights, RANK).adapter
    assert_close(products(merged), dense_mean(adapters, weights), **CLOSE)
    assert torch.equal(merged[A], adapters[0][A])


@given(federations())
def test_fedsvd_is_exact_with_mixed_ranks_and_makes_a_orthonormal(federation):
    adapters, weights = with_shared_a(federation[0]), federation[1]
    merged = MERGES["fedsvd"](adapters, weights, RANK).adapter
    assert_close(products(merged), dense_mean(adapters, weights), **CLOSE)
    assert_close(merged[A] @ merged[A].T, torch.eye(RANK), **CLOSE)


@given(federations(mixed_ranks=False))
def test_shared_a_under_a_private_b_is_the_dense_mean_with_that_b(federation):
    adapters, weights = federation
    private = {name: b for name, b in adapters[0].items() if "lora_B" in name}
    merged = MERGES["shared-a"](adapters, weights, RANK).adapter
    expected = dense_mean([adapter | private for adapter in adapters], weights)
    assert_close(products(merged | private), expected, **CLOSE)


def test_shared_a_does_not_shrink_rows_that_few_sites_hold():
    wide, narrow = random_adapter(0, rank=3), random_adapter(1, rank=1)
    merged = MERGES["shared-a"]([wide, narrow], [0.25, 0.75], 3).adapter
    assert_close(merged[A][0], 0.25 * wide[A][0] + 0.75 * narrow[A][0])
    assert_close(merged[A][1:], wide[A][1:])


def test_opposite_factors_cancel_under_average_but_not_under_svd():
    adapter = random_adapter(0)
    pair = [adapter, {name: -tensor for name, tensor in adapter.items()}]
    averaged = MERGES["average"](pair, [0.5, 0.5], 2)
    assert not any(product.any() for product in products(averaged.adapter).values())
    assert averaged.error == pytest.approx(1)
    assert_close(products(MERGES["svd"](pair, [0.5, 0.5], 2).adapter), products(adapter), **CLOSE)


def test_two_unit_updates_by_hand():
    units = [{A: torch.eye(2)[[i]], B: torch.eye(2)[:, [i]]} for i in range(2)]
    norm = math.hypot(0.75, 0.25)
    assert MERGES["average"](units, [0.75, 0.25], 1).error * norm == pytest.approx(0.375)
    best = MERGES["svd"](units, [0.75, 0.25], 1)
    assert best.error * norm == pytest.approx(0.25)
    assert_close(best.adapter[B] @ best.adapter[A], torch.tensor([[0.75, 0.0], [0.0, 0.0]]))


def test_svd_leaves_empty_directions_trainable():
    untrained = {name: t * ("lora_A" in name) for name, t in random_adapter(0).items()}
    merged = MERGES["svd"]([untrained], [1.0], 2).adapter
    assert_close(merged[A].norm(dim=1), torch.ones(2))


@pytest.mark.parametrize("rule", MERGES)
def test_other_weights_such_as_a_head_are_averaged_in_their_own_type(rule):
    adapters = [random_adapter(0) | {"head": torch.full((2,), value)} for value in (1.0, 5.0)]
    adapters = [{name: t.bfloat16() for name, t in adapter.items()} for adapter in adapters]
    merged = MERGES[rule](adapters, [0.75, 0.25], 2).adapter
    assert merged["head"].tolist() == [2, 2]
    assert {tensor.dtype for tensor in merged.values()} == {torch.bfloat16}
