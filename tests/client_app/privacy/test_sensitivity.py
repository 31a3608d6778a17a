"""Adding one unit to a file moves no sum by more than its bound, at any site or in any split."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from client_app.privacy.noisy_sums import BoundedScores, clipped_sum
from client_app.privacy.unit_gradients import UnitGradients
from client_app.privacy.units import encode_units, unit_losses
from fedloom.scores import Mean
from tasks.data.splitting.federated import partition_data
from tasks.registry import build_task, columns_of
from tests.support import tiny
from tests.support.privacy import flat, moved_weights

CLIP_NORM = 0.01  # below every gradient's norm, so that any further effect would show
MEANS = BoundedScores([Mean(name="loss", better="lower", bound=20)])


def rows_of(patients):
    """Few texts and groups, so that units often share them."""
    row = st.fixed_dictionaries(
        {
            "instruction": st.sampled_from(["a", "b" * 30]),
            "output": st.sampled_from(["x", "yz" * 4, "long " * 20]),
            "lang": st.sampled_from(["de", "en"]),
            "group": st.sampled_from(["", "g", "h", "i"]),
            "patient": st.sampled_from(patients),
        }
    )
    return st.lists(row, min_size=1, max_size=4)


def by_row(rows):
    """Without a group column, which would be the unit."""
    return [{name: value for name, value in row.items() if name != "group"} for row in rows]


@pytest.fixture(scope="module")
def sums(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("neighbours")
    task = build_task(recipe())
    trained = task.load(moved_weights(task), training=False)

    def from_files(rows, test_rows, unit, kind):
        if unit == "group":
            rows, test_rows = (
                [r | {"group": r["patient"]} for r in x or []] for x in (rows, test_rows)
            )
        elif unit is None:
            rows, test_rows = by_row(rows), by_row(test_rows or [])
        overrides = [f"data.path={tiny.save_rows(folder / 'rows.jsonl', rows)}"]
        if test_rows:
            overrides.append(f"data.test_path={tiny.save_rows(folder / 'test.jsonl', test_rows)}")
        overrides += ["privacy.unit=patient"] * (unit == "patient")
        job = recipe("privacy.epsilon=1", f"partition.kind={kind}", "partition.sites=2", *overrides)
        dealt, found = partition_data(job, columns_of(job)), {}
        for site, splits in dealt.sites.items():
            for split, numbers in splits.items():
                units = encode_units(task, [dealt.rows[number] for number in numbers], unit)
                if split == "train":
                    gradient = UnitGradients(task, trained, 320).clipped_sum(units, CLIP_NORM)
                    found[site, split] = flat(gradient) / CLIP_NORM
                else:
                    vectors = [
                        MEANS.vector({"loss": x}, len(x)) for x in unit_losses(task, units, 320)
                    ]
                    found[site, split] = clipped_sum(vectors, 2, MEANS.bound) / MEANS.bound
        return found

    return from_files


@settings(max_examples=25)
@given(
    others=st.lists(rows_of(list("ABCDEF")), min_size=2, max_size=4),
    tested=st.none() | rows_of(list("AG")),
    added=rows_of(["new"]) | rows_of(["newer"]) | rows_of(["newest"]),
    to_test_file=st.booleans(),
    place=st.integers(0, 8),
    unit=st.sampled_from([None, "patient", "group"]),
    kind=st.sampled_from(["iid", "language"]),
)
def test_one_added_unit_moves_one_sum_and_by_at_most_its_bound(
    sums, others, tested, added, to_test_file, place, unit, kind
):
    rows = [row for some in others for row in some]
    rows += [rows[0] | {"lang": lang} for lang in ("de", "en")]  # the set of languages is public
    added = added if unit else added[:1]
    before = sums(rows, tested, unit, kind)
    if tested and to_test_file:
        after = sums(rows, added + tested, unit, kind)
    else:
        after = sums(rows[:place] + added + rows[place:], tested, unit, kind)
    *unmoved, moved = sorted(torch.dist(before[key], after[key]).item() for key in before)
    assert 0.4 < moved <= 1 + 1e-4
    assert max(unmoved) < 1e-4


def test_a_patient_stays_whole_whatever_its_groups_and_the_seed(recipe, tmp_path):
    rows = [row | {"patient": f" p{n % 40}" + " " * (n % 3)} for n, row in enumerate(tiny.rows())]
    path = tiny.save_rows(tmp_path / "rows.jsonl", rows)

    def places(*overrides):
        job = recipe(f"data.path={path}", "privacy.epsilon=1", "privacy.unit=patient", *overrides)
        return {
            (number % 40, site, split)
            for site, splits in partition_data(job, columns_of(job)).sites.items()
            for split, numbers in splits.items()
            for number in numbers
        }

    assert len(places()) == 40
    assert len({place[1:] for place in places()}) > 6
    assert places("seed=1") == places() != places("simulation.split_key=1")


@pytest.mark.parametrize(("kind", "at_home"), [("language", 0.85), ("iid", 1 / 3)])
def test_dealing_by_hash_keeps_the_shares_on_average(recipe, tmp_path, kind, at_home):
    path = tiny.save_rows(tmp_path / "rows.jsonl", by_row(tiny.rows(600)))
    job = recipe(f"data.path={path}", "privacy.epsilon=1", f"partition.kind={kind}")
    held = partition_data(job, columns_of(job)).composition()
    for site, language in zip(held, tiny.WORDS, strict=True):
        total = sum(counts[language] for counts in held.values())
        assert held[site][language] / total == pytest.approx(at_home, abs=0.07)


def test_a_copy_in_another_language_moves_no_other_row(recipe, tmp_path):
    def sites_of(rows):
        path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
        job = recipe("privacy.epsilon=2", f"data.path={path}", "partition.own_share=1")
        dealt = partition_data(job, columns_of(job)).sites
        return {row: site for site in dealt for rows in dealt[site].values() for row in rows}

    rows = by_row(tiny.rows(20))
    copies = [row | {"lang": "en"} for row in rows if row["lang"] == "de"]
    assert sites_of(rows).items() <= sites_of(rows + copies).items()
