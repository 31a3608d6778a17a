from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.errors import InputError
from fedloom.recipe.data import PartitionSettings
from fedloom.recipe.loading import load_recipe
from tasks.data.splitting.federated import partition_data
from tasks.data.splitting.partitions import deal_by_language, deal_iid
from tasks.instruction.task import InstructionTask
from tests.support import tiny

COLUMNS = InstructionTask.columns


def composition(rows_per_language, own_share):
    languages = [language for language in "abcdefgh" for _ in range(rows_per_language)]
    dealt = deal_by_language(range(len(languages)), languages, list("ABCDEFGH"), own_share, 0)
    return [Counter(languages[row] for row in rows) for rows in dealt.values()]


def held(dealt, split, column):
    values = dealt.rows[column][:]
    return {site: {values[row] for row in splits[split]} for site, splits in dealt.sites.items()}


def everywhere(dealt, split, column="group"):
    return set().union(*held(dealt, split, column).values())


def test_the_papers_split_of_48960_rows():
    for own, counts in zip("abcdefgh", composition(48_960, 0.85), strict=True):
        assert counts[own] == 41_616
        assert sorted(counts.values()) == [1_049] * 6 + [1_050, 41_616]


def test_the_two_ends_are_monolingual_and_fully_mixed():
    assert composition(80, 1.0) == [{language: 80} for language in "abcdefgh"]
    assert composition(80, 0.125) == [dict.fromkeys("abcdefgh", 10)] * 8


@given(st.lists(st.sampled_from("abcde")), st.integers(1, 12), st.floats(0, 1), st.integers(0, 9))
def test_every_row_is_dealt_once_whatever_the_number_of_sites(languages, count, share, seed):
    rows, sites = range(len(languages)), list(map(str, range(count)))
    for dealt in (deal_by_language(rows, languages, sites, share, seed), deal_iid(rows, sites, 0)):
        assert list(dealt) == sites
        assert sorted(row for part in dealt.values() for row in part) == list(rows)


def test_with_spare_sites_a_language_has_several_homes(recipe):
    dealt = partition_data(recipe("partition.sites=6", "partition.own_share=1"), COLUMNS)
    assert list(held(dealt, "train", "lang").values()) == [{"de"}, {"en"}, {"es"}] * 2


@pytest.mark.parametrize("kind", ["language", "iid", "column"])
def test_no_translation_of_a_held_out_row_is_trained_on_at_any_site(recipe, kind):
    dealt = partition_data(recipe(f"partition.kind={kind}", "partition.column=lang"), COLUMNS)
    groups = [everywhere(dealt, split) for split in ("train", "validation", "test")]
    assert all(groups)
    assert sum(map(len, groups)) == len(set().union(*groups)) == 60


def test_duplicates_without_a_group_stay_together_and_more_rows_move_none(recipe, tmp_path):
    splits = []
    for count in (30, 60):
        rows = [{"instruction": str(n), "output": "x"} for n in range(count)] * 3
        path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
        dealt = partition_data(recipe(f"data.path={path}", "partition.kind=iid"), COLUMNS)
        splits.append([everywhere(dealt, split, "instruction") for split in ("train", "test")])
        assert not splits[-1][0] & splits[-1][1]
    assert all(few < many for few, many in zip(*splits, strict=True))


def test_training_rows_that_share_a_group_with_the_test_file_are_left_out_aloud(recipe, tmp_path):
    test_rows = [row | {"input": "other"} for row in tiny.rows(5)]
    dealt = partition_data(
        recipe(f"data.test_path={tiny.save_rows(tmp_path / 't.jsonl', test_rows)}"), COLUMNS
    )
    assert everywhere(dealt, "test") == {f"number-{n}" for n in range(5)}
    assert len(everywhere(dealt, "train") | everywhere(dealt, "validation")) == 55
    assert "15 rows of data.path share a group" in dealt.notes[0]


def test_test_rows_without_a_group_still_keep_their_translations_out(recipe, tmp_path):
    path = tiny.save_rows(tmp_path / "t.jsonl", [tiny.rows()[0] | {"group": None}])
    dealt = partition_data(recipe(f"data.test_path={path}"), COLUMNS)
    assert "number-0" not in everywhere(dealt, "train") | everywhere(dealt, "validation")
    assert dealt.notes[0].startswith("3 rows")


def test_a_folder_is_one_site_per_file(recipe, tmp_path):
    for site, language in (("St. Anna", "de"), ("north", "en")):
        tiny.save_rows(
            tmp_path / f"{site}.jsonl", [r for r in tiny.rows() if r["lang"] == language]
        )
    (tmp_path / "README.md").write_text("not data")
    dealt = partition_data(recipe(f"data.path={tmp_path}"), COLUMNS)
    assert held(dealt, "train", "lang") == {"St. Anna": {"de"}, "north": {"en"}}


@pytest.mark.parametrize("privacy", [[], ["privacy.epsilon=2"]])
def test_an_alpaca_file_without_lang_is_dealt_evenly_by_the_multilingual_recipe(tmp_path, privacy):
    rows = [{"instruction": f"Count to {n}.", "input": "", "output": "x"} for n in range(2000)]
    path = tiny.save_rows(tmp_path / "alpaca.jsonl", rows)
    dealt = partition_data(load_recipe("multilingual", [f"data.path={path}", *privacy]), COLUMNS)
    sizes = [sum(map(len, splits.values())) for splits in dealt.sites.values()]
    assert sizes == pytest.approx([250] * 8, abs=50 if privacy else 3)
    assert dealt.notes == []


def test_rows_without_a_language_take_no_languages_home():
    dealt = deal_by_language(range(12), ["de", "en", ""] * 4, ["a", "b"], 1.0, 0)
    assert [Counter(row % 3 for row in rows) for rows in dealt.values()] == [
        {0: 4, 2: 2},
        {1: 4, 2: 2},
    ]


def test_a_column_alone_deals_by_that_column_even_in_a_folder_of_files(tmp_path):
    tiny.save_rows(tmp_path / "one.jsonl", tiny.rows(20))
    tiny.save_rows(tmp_path / "two.jsonl", tiny.rows(40)[60:])
    for path in (tmp_path / "one.jsonl", tmp_path):
        job = load_recipe("multilingual", [f"data.path={path}", "partition.column=lang"])
        assert held(partition_data(job, COLUMNS), "train", "lang") == {
            tag: {tag} for tag in tiny.WORDS
        }
    assert PartitionSettings(column="ward").kind == "column"


def test_the_seed_decides_the_deal(recipe):
    first, again, other = (
        partition_data(recipe(f"seed={s}"), COLUMNS).fingerprint() for s in (0, 0, 1)
    )
    assert first == again != other


def test_max_train_rows_caps_each_site(recipe):
    dealt = partition_data(recipe("data.max_train_rows=5"), COLUMNS)
    assert [len(splits["train"]) for splits in dealt.sites.values()] == [5, 5, 5]


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        ({"lang": None}, ["partition.kind=shards"], "set partition.kind to iid"),
        ({}, ["partition.kind=column", "partition.column=ward"], "there is no column 'ward'"),
        (
            {"ward": "a\nb"},
            ["partition.kind=column", "partition.column=ward"],
            "cannot name a site",
        ),
    ],
)
def test_a_partition_that_the_rows_cannot_support(recipe, tmp_path, change, overrides, message):
    path = tiny.save_rows(tmp_path / "rows.jsonl", [row | change for row in tiny.rows()])
    with pytest.raises(InputError, match=message):
        partition_data(recipe(f"data.path={path}", *overrides), COLUMNS)
