"""The arithmetic of private synthetic text."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from client_app.methods import neighbours
from client_app.methods.neighbours import nearest
from client_app.privacy.noisy_sums import tally
from server_app.methods.candidates import Pool
from strategies import voting


def on_a_circle(places):
    """So that cosine distance grows with the distance on the line."""
    angles = 0.2 * torch.tensor(places, dtype=torch.float32)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


def votes(records, record_codes, candidates, candidate_codes, picks, units=None):
    choices = nearest(records, record_codes, candidates, candidate_codes, picks)
    return tally(choices, units or [1] * len(records), len(candidates))


def test_the_worked_example_of_votes():
    records, candidates = on_a_circle([0.1, 1.6]), on_a_circle([0, 1, 2, 10])
    assert votes(records, torch.zeros(2), candidates, torch.zeros(4), 2).tolist() == [1, 2, 1, 0]


def test_the_worked_example_of_quotas():
    assert voting.quotas(torch.tensor([30, -2, 10]), 8) == [6, 0, 2]
    assert voting.quotas(torch.tensor([-1, 0, -3]), 7) == [3, 2, 2]


def test_negatives_are_cut_after_summing():
    assert voting.total([torch.tensor([3.0, -2.0]), torch.tensor([-1.0, 1.0])], 2).tolist() == [
        2,
        0,
    ]


@given(st.lists(st.floats(-5, 1e6), min_size=1, max_size=12), st.integers(0, 1000))
def test_quotas_add_up_and_are_each_within_one(counts, size):
    found = torch.tensor(voting.quotas(torch.tensor(counts), size))
    assert found.sum() == size
    assert ((found - size * voting.shares(torch.tensor(counts))).abs() < 1).all()


@st.composite
def elections(draw):
    """With few distinct vectors, so that there are ties and near ties."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))

    def some(count):
        vectors = torch.randint(-1, 2, (count, 3), generator=generator).float()
        jitter = draw(st.sampled_from([0, 1e-7, 1])) * torch.randn(count, 3, generator=generator)
        return vectors + jitter, torch.randint(3, (count,), generator=generator)

    return *some(draw(st.integers(1, 25))), *some(draw(st.integers(1, 15))), draw(st.integers(1, 7))


@given(elections())
def test_one_record_moves_the_votes_by_root_k_at_most_and_only_within_its_code(election):
    records, codes, candidates, offered, picks = election
    moved = votes(*election) - votes(records[1:], codes[1:], candidates, offered, picks)
    assert moved.norm() <= math.sqrt(picks) + 1e-12
    assert not moved[offered != codes[0]].any()
    assert moved.sum() == min(picks, (offered == codes[0]).sum())


@given(elections())
def test_a_patient_with_many_rows_moves_them_no_further(election):
    assert votes(*election, units=[len(election[0])]).norm() <= math.sqrt(election[-1]) + 1e-12


@given(elections())
def test_the_neighbours_are_those_of_a_plain_loop_whatever_the_block(election):
    records, codes, candidates, offered, picks = election
    found = nearest(*election)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neighbours, "_BLOCK_CELLS", 1)
        assert torch.equal(nearest(*election), found)
    for record, code, chosen in zip(records, codes, found, strict=True):
        likeness = torch.cosine_similarity(record[None].double(), candidates.double(), eps=1e-30)
        best = likeness[offered == code].sort(descending=True).values[:picks]
        assert likeness[chosen[chosen >= 0]].tolist() == pytest.approx(best.tolist(), abs=2e-3)


def test_a_tie_goes_to_the_lower_number_and_nonsense_to_no_more_votes():
    candidates = torch.tensor([[math.nan, 1], [1, 0], [5, 0], [1, 0], [math.inf, 0]])
    assert votes(torch.eye(2)[:1], torch.zeros(1), candidates, torch.zeros(5), 2).tolist() == [
        0,
        1,
        1,
        0,
        0,
    ]
    assert tally(torch.tensor([[2, 2, -1, 0]]), [1], 3).tolist() == [1, 0, 1]


def test_candidates_are_drawn_in_proportion_to_their_votes():
    cast, codes = torch.tensor([6.0, 3, 1, 0, 0, -4]), torch.tensor([0, 0, 0, 0, 1, 1])
    draws = torch.tensor([voting.select(cast, codes, [1, 1], True, seed) for seed in range(2000)])
    shares = draws.flatten().bincount() / 2000
    assert shares.tolist() == pytest.approx([0.6, 0.3, 0.1, 0, 0.5, 0.5], abs=0.04)
    assert voting.select(cast, codes, [2, 0], False, 0) == [0, 1]
    assert voting.select(cast, codes, [9, 0], True, 0) == [0, 1, 2, 3]


def test_the_pool_turns_away_empty_repeated_and_cut_off_texts_and_then_gives_up():
    pool = Pool([2, 1])
    assert pool.next_draws() == [0, 0, 1]
    for text, code in [("Hello there.", 0), ("hello  THERE", 1), (" ... ", 0), (None, 1)]:
        pool.offer(text, code)
    assert [one.text for one in pool.texts] == ["Hello there."]
    assert pool.filtered == {"cut_off": 1, "empty": 1, "duplicate": 1}
    for _ in range(9):
        for code in pool.next_draws():
            pool.offer(None, code)
    assert pool.filtered["cut_off"] == 4 * 3 - 3
