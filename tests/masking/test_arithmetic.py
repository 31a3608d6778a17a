"""Whole numbers, masks and the figures that are summed, without any site."""

from statistics import fmean, stdev

import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from client_app.local.exact_scores import exact_scores
from client_app.privacy.noisy_sums import BoundedScores
from fedloom.masking import fixed_point
from fedloom.masking.cohort import Cohort
from fedloom.masking.figures import as_report, as_sums
from fedloom.masking.masks import Vector, add_masks, added_up
from fedloom.messages import Report
from fedloom.messages.masking import Statement
from fedloom.scores import ACCURACY, Mean, Ratio
from fedloom.scores.job import JobScores
from fedloom.tensors import layout_of
from server_app.outputs.estimates import estimate

NARROW, WIDE = "layer.lora_B.weight", "head.bias"


def uploads(changes, figures, told=lambda site: "cohort"):
    keys = {f"site-{n}": X25519PrivateKey.generate() for n in range(len(changes))}
    public = {site: key.public_key().public_bytes_raw().hex() for site, key in keys.items()}
    sizes = fixed_point.lane_sizes(layout_of(changes[0]))
    for (site, key), own, numbers in zip(keys.items(), changes, figures, strict=True):
        vector = fixed_point.encode(fixed_point.whole_numbers(own, 1 / len(keys)), sizes, numbers)
        add_masks(vector, site, key, public, told(site))
        yield Vector.from_bytes(vector.to_bytes(), sizes[0])


def summed(changes, figures, **options):
    total = added_up(uploads(changes, figures, **options))
    return fixed_point.decode(total, layout_of(changes[0]), len(figures[0]))


@given(st.integers(1, 5), st.integers(0, 2**32), st.floats(-1e30, 1e30))
def test_the_masked_sum_is_the_plain_sum_of_whole_numbers(sites, seed, large):
    chance = torch.Generator().manual_seed(seed)
    changes = [
        {NARROW: torch.randn(3, 5, generator=chance), WIDE: 1e6 * torch.randn(4, generator=chance)}
        for _ in range(sites)
    ]
    tensors, figures = summed(changes, [[-0.25 * n, large, 3] for n in range(sites)])
    for name, scale in ((NARROW, 2**26), (WIDE, 2**30)):
        plain = sum((one[name].double() * (scale / sites)).round().long() for one in changes)
        assert torch.equal(tensors[name], plain.double() / scale)
    assert figures == pytest.approx([-0.25 * sum(range(sites)), sites * large, 3 * sites], 1e-15)


@pytest.mark.parametrize("sign", [1, -1])
def test_100_sites_at_the_end_of_the_range_do_not_wrap(sign):
    extreme = {NARROW: torch.full((2,), sign * 31.0), WIDE: torch.full((2,), sign * 2.0**31)}
    assert fixed_point.out_of_range(extreme, [2.0**159]) is None
    tensors, [figure] = summed([extreme] * 100, [[sign * 2.0**159]] * 100)
    torch.testing.assert_close(tensors, {name: one.double() for name, one in extreme.items()})
    assert figure == sign * 100 * 2.0**159
    for name, one in extreme.items():
        assert fixed_point.out_of_range({name: one * 1.001}, []) == name
        assert fixed_point.out_of_range({name: one * torch.nan}, []) == name


def looks_random(upload, update):
    packed = upload.to_bytes()
    counts = (np.bincount(part, minlength=256) for part in np.split(packed, [4 * len(update)]))
    is_uniform = all(stats.chisquare(one).pvalue > 1e-9 for one in counts)
    return is_uniform and abs(np.corrcoef(upload.words.view(np.int32), update)[0, 1]) < 0.02


def test_an_upload_is_uniform_and_tells_nothing_of_its_update():
    update = {NARROW: torch.randn(100_000) / 100, WIDE: torch.randn(5000)}
    for upload in uploads([update] * 3, [[1.0]] * 3):
        assert looks_random(upload, update[NARROW])
        first, second = upload.words[:65536].reshape(2, -1)  # no block of the stream repeats
        assert np.abs((first - second).view(np.int32).astype(float)).mean() > 2**29
    [unmasked] = uploads([update], [[1.0]])
    assert not looks_random(unmasked, update[NARROW])


def test_a_site_that_was_told_another_cohort_makes_the_sum_garbage():
    changes = [{NARROW: torch.zeros(50_000)}] * 3

    def told(site):
        return "another" if site == "site-1" else "cohort"

    assert summed(changes, [[0]] * 3, told=told) is None
    total = added_up(uploads(changes, [[0]] * 3, told))
    assert stats.chisquare(np.bincount(total.words.view(np.uint8))).pvalue > 1e-9


LOSS = Mean(name="loss", better="lower", bound=10)
HITS = Ratio(name="hits", better="higher", percent=True)
SCORES = JobScores([LOSS, ACCURACY, HITS])


def pooled(parts):
    each = [as_sums(Report(scores=part), SCORES)["scores"] for part in parts]
    assert len({str({name: len(cell) for name, cell in one.items()}) for one in each}) == 1
    sums = {name: np.sum([one[name] for one in each], axis=0).tolist() for name in each[0]}
    return as_report({"scores": sums}, {"scores": len(parts)}, SCORES).scores


@given(st.lists(st.lists(st.floats(0, 9), min_size=2, max_size=9), min_size=3, max_size=5))
def test_summed_scores_are_those_of_all_rows_together(losses):
    def scored(own):
        values = {"loss": own, "hits": [(float(one > 7), float(one > 5)) for one in own]}
        return exact_scores(SCORES, values, range(len(own)))

    rows = [one for own in losses for one in own]
    found = pooled(list(map(scored, losses)))
    assert (found.rows, found.means["loss"]) == (len(rows), pytest.approx(fmean(rows)))
    assert found.errors["loss"] == pytest.approx(stdev(rows) / len(rows) ** 0.5, abs=1e-6)
    assert found.means.get("hits") == scored(rows).means.get("hits")


def test_summed_noisy_scores_give_the_estimate_that_the_sites_own_would():
    bounded = BoundedScores(SCORES.listed)
    totals = ([100, -90, 60, 40, 90], [150, -400, 10, 70, 99], [60, 20, 130, 9, 30])
    parts = [bounded.scores(torch.tensor(t).double(), n) for n, t in enumerate(totals, start=1)]
    for score in SCORES.listed:
        apart = estimate([part.model_dump(exclude_none=True) for part in parts], score)
        together = estimate([pooled(parts).model_dump(exclude_none=True)], score)
        assert (together.value, *together.interval) == pytest.approx(
            (apart.value, *apart.interval), rel=0.01
        )


@pytest.mark.parametrize(
    ("held", "wanted"),
    [
        (["en", "en", "en"], ["en"]),
        (["en", "en", "de", "es"], []),
        (["en", "en", "en", "de"], []),  # all less English would be the last site's
        (["en", "en", "en", "en rest"], []),
        (["en de", "en de", "en de", "en"], ["de", "en"]),
        (["en de", "en es", "en fr"], ["en"]),
        (["en de fr", "en de", "en de", "en"], ["en"]),
    ],
)
def test_no_sum_and_no_difference_of_sums_is_of_fewer_than_three_sites(held, wanted):
    def statement(tags):
        figures = {f"languages/{tag}": {"count": 2} for tag in tags.split() if tag != "rest"}
        figures |= {"languages/": {}} if "rest" in tags else {}
        return Statement(own_key="", round_key="", start="", needs_all=True, figures=figures)

    cohort = Cohort({str(n): statement(tags) for n, tags in enumerate(held)}, "equal")
    assert list(cohort.figures) == [f"languages/{tag}" for tag in wanted]
