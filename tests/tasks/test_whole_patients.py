"""Which rows stay in one split, in simulation, and who gets test and validation rows."""

from collections import defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.errors import InputError
from fedloom.storage.site_folder import SPLITS
from server_app.federation.simulated import open_simulation
from server_app.federation.simulated_sites import check_sites, partition_rows
from tests.support import tiny
from tests.support.in_process import run_job
from tests.support.privacy import PRIVATE, ledger_of

BY_WARD = "partition={kind='column', column='ward'}"


def notes(patients, ward="a", each=2):
    return [
        {
            "instruction": f"{ward} {patient} {n}",
            "output": "x",
            "ward": ward,
            "group": f"p{patient}",
        }
        for patient in patients
        for n in range(each)
    ]


def without(column, rows):
    return [{name: value for name, value in row.items() if name != column} for row in rows]


def splits_of(dealt, column="group"):
    found, values = defaultdict(set), dealt.rows[column][:]
    for splits in dealt.sites.values():
        for split, rows in splits.items():
            for row in rows:
                found[values[row]].add(split)
    return found


@pytest.fixture(scope="module")
def on(recipe, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patients")

    def job(rows, *overrides):
        return recipe(f"data.path={tiny.save_rows(folder / 'rows.jsonl', rows)}", *overrides)

    return job


def open_and_close(job, out):
    with open_simulation(job, out, False, lambda event: None) as opened:
        return opened.federation


def test_a_hospital_with_16_patients_has_test_and_validation_rows_for_every_seed(on):
    rows = notes(range(16), "small") + notes(range(16, 80), "large", each=1)
    shares, lacked = "data={validation_share=0.1, test_share=0.1}", 0
    for seed in range(25):
        job = on(rows, BY_WARD, shares, f"seed={seed}")
        dealt, by_hash = partition_rows(job), partition_rows(job, first_rules=True)
        assert all(numbers for splits in dealt.sites.values() for numbers in splits.values())
        assert check_sites(job, dealt) == []
        empty = sum(not numbers for one in by_hash.sites.values() for numbers in one.values())
        now, before = splits_of(dealt), splits_of(by_hash)
        assert sum(now[patient] != before[patient] for patient in now) == empty
        lacked += empty
    assert lacked > 3


@given(
    st.lists(st.sets(st.integers(0, 11), min_size=1, max_size=5), min_size=1, max_size=4),
    st.integers(0, 99),
)
def test_filling_a_split_keeps_every_row_its_site_and_each_patient_whole(on, wards, seed):
    rows = [row for n, patients in enumerate(wards) for row in notes(sorted(patients), f"w{n}")]
    dealt = partition_rows(on(rows, BY_WARD, f"seed={seed}"))
    assert all(len(splits) == 1 for splits in splits_of(dealt).values())
    for site, splits in dealt.sites.items():
        held = sorted(row for numbers in splits.values() for row in numbers)
        assert held == [number for number, row in enumerate(rows) if row["ward"] == site]
        assert splits["train"]
    if sum(map(len, wards)) == len(set().union(*wards)):  # no ward's choice binds another
        for patients, splits in zip(wards, dealt.sites.values(), strict=True):
            filled = [bool(splits[split]) for split in ("train", "test", "validation")]
            assert filled == [len(patients) > place for place in range(3)]


@pytest.mark.parametrize("kind", ["iid", "language", "quantity"])
def test_sites_that_outnumber_the_held_out_rows_get_some_too(on, kind):
    job = on(notes(range(60), each=1), f"partition={{kind='{kind}', sites=10, sigma=0.1}}")
    shares = job.data.model_copy(update={"validation_share": 0.02, "test_share": 0.02})
    dealt = partition_rows(job.model_copy(update={"data": shares}))
    assert all(dealt.unit_counts(split)[site] for site in dealt.sites for split in SPLITS)


def test_a_site_column_is_never_passed_over_for_another_kind(on, tmp_path):
    with pytest.raises(InputError, match="Remove one of the two"):
        open_and_close(on(notes(range(9)), "partition={kind='iid', column='ward'}"), tmp_path / "a")


def test_a_share_of_zero_stays_empty_and_is_no_cause_for_a_warning(on):
    job = on(notes(range(9)), BY_WARD, "data.test_share=0")
    assert partition_rows(job).sites["a"]["test"] == []
    assert check_sites(job, partition_rows(job)) == []


def test_a_row_whose_label_is_not_listed_fills_no_split(recipes, tmp_path):
    labels = ["cat", "dog", "cat"] + ["eel"] * 30
    rows = [{"text": str(n), "label": label} for n, label in enumerate(labels)]
    path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
    settings = (f"data.path={path}", "task.labels=cat,dog", "partition.sites=1")
    for seed in range(5):
        dealt = partition_rows(recipes("text-classification", *settings, f"seed={seed}"))
        assert [dealt.unit_counts(split) for split in SPLITS] == [{"site-0": 1}] * 3


def test_no_unit_is_moved_for_another_in_a_private_job(on):
    few, many = (splits_of(partition_rows(on(notes(range(n)), BY_WARD, *PRIVATE))) for n in (2, 40))
    assert few.items() <= many.items()


def test_with_privacy_the_group_is_the_unit_as_if_it_had_been_named(on, tmp_path):
    rows = [row | {"Patient ID": row["group"]} for row in notes(range(40), each=3)]
    settings = (
        without("group", rows),
        "data.columns.group=Patient ID",
        "method.rounds=1",
        *PRIVATE,
    )
    implied, named = (partition_rows(on(*settings, *more)) for more in ([], ["privacy.unit=group"]))
    assert implied.sites == named.sites
    assert sum(sum(implied.unit_counts(split).values()) for split in SPLITS) == 40

    job = run_job(on(*settings), tmp_path)
    assert {site["privacy"]["unit"] for site in job.summary["sites"].values()} == {"group"}
    assert {event.unit for event in ledger_of(tmp_path / "sites" / "site-0")} == {"group"}


def test_without_a_group_column_or_for_built_in_data_the_row_is_the_unit(on, recipe):
    assert partition_rows(on(without("group", notes(range(9))), *PRIVATE)).unit is None
    assert partition_rows(recipe("data.path=builtin:cldr", *PRIVATE)).unit is None


@pytest.mark.parametrize("place", [0, 7])
@pytest.mark.parametrize("nameless", [{"group": ""}, {"group": None}, {}])
def test_a_row_without_its_patient_is_refused_or_skipped_but_never_a_unit(on, place, nameless):
    rows = notes(range(9))
    rows.insert(place, {"instruction": "whose?", "output": "x"} | nameless)
    with pytest.raises(InputError, match=f"line {place + 1}.*'group'"):
        partition_rows(on(rows, *PRIVATE))
    dealt = partition_rows(on(rows, "data.skip_bad_rows=true", *PRIVATE))
    assert (dealt.unit, len(dealt.rows), len(dealt.notes)) == ("group", 18, 1)
    assert len(partition_rows(on(rows)).rows) == 19


def test_a_site_root_keeps_the_unit_of_its_ledgers(on, tmp_path):
    for number, (first, unit) in enumerate(
        [([], None), (["privacy.unit=instruction"], "instruction")]
    ):
        root, rows = f"simulation.site_root={tmp_path / f'root-{number}'}", notes(range(40))
        open_and_close(on(without("group", rows), root, *PRIVATE, *first), tmp_path / f"a{number}")
        assert partition_rows(on(rows, root, *PRIVATE)).unit == unit
        open_and_close(on(rows, root, *PRIVATE), tmp_path / f"b{number}")


@pytest.mark.parametrize("private", [(True, True), (True, False), (False, True)])
def test_a_site_root_refuses_the_same_patients_under_a_second_name(on, recipe, tmp_path, private):
    root, (first, second) = (
        f"simulation.site_root={tmp_path / 'root'}",
        (PRIVATE * p for p in private),
    )
    earlier = on(notes(range(40)), root, *first)
    open_and_close(earlier, tmp_path / "first")

    def under_a_second_name(rows, out):
        path = tiny.save_rows(tmp_path / "other.jsonl", rows) if rows else earlier.data.path
        open_and_close(recipe(f"data.path={path}", "data.name=again", root, *second), out)

    others = notes(range(40, 80), "b")
    copied = [row | {"group": "renamed"} for row in notes([3])]
    for rows in (None, others + notes([3], "b"), others + copied):
        with pytest.raises(InputError, match=r"Set data\.name=default"):
            under_a_second_name(rows, tmp_path / "second")
    under_a_second_name(others, tmp_path / "second")


@pytest.mark.parametrize("privacy", [(), PRIVATE])
def test_given_splits_are_used_as_such_and_none_of_their_patients_is_trained_on(
    recipe, tmp_path, privacy
):
    given = {"train": range(40), "validation": range(36, 46), "test": range(44, 50)}
    for split, patients in given.items():
        tiny.save_rows(tmp_path / f"{split}.jsonl", notes(patients, split))
    dealt = partition_rows(recipe(f"data.path={tmp_path}", *privacy))
    wanted = {"train": range(36), "validation": range(36, 44), "test": range(44, 50)}
    assert splits_of(dealt) == {f"p{n}": {s} for s, patients in wanted.items() for n in patients}
    texts = dealt.rows["instruction"][:]
    for splits in dealt.sites.values():
        assert all(texts[row].startswith(split) for split in SPLITS for row in splits[split])
    assert dealt.notes[0].startswith("12 rows")


def test_the_rows_of_one_growing_conversation_share_a_split(recipe, tmp_path):
    def talk(number, exchanges):
        roles = ["user", "assistant"] * exchanges
        return {"messages": [{"role": r, "content": f"{number}-{n}"} for n, r in enumerate(roles)]}

    rows = [talk(number, exchanges) for exchanges in (3, 1, 2) for number in range(40)]
    dealt = partition_rows(recipe(f"data.path={tiny.save_rows(tmp_path / 'talks.jsonl', rows)}"))
    talks = {s: {row % 40 for own in dealt.sites.values() for row in own[s]} for s in SPLITS}
    assert all(talks.values())
    assert sum(map(len, talks.values())) == 40
