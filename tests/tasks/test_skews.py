"""The partitions that deal by label or by size."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.errors import InputError
from fedloom.recipe import Recipe
from fedloom.recipe.data import PartitionSettings
from server_app.federation.partition_record import PartitionRecord
from tasks.base import Columns
from tasks.data.splitting.federated import partition_data
from tasks.data.splitting.skews import draw_skew, planted_groups, whole_rows
from tasks.instruction.task import InstructionTask
from tests.support import tiny

KINDS = ["dirichlet", "shards", "quantity", "cluster", "multi-level"]
ROWS = [{"text": str(n), "label": n % 10, "patient": n // 3} for n in range(1000)]


def drawn(labels, seed=0, **settings):
    return draw_skew(PartitionSettings(**settings), np.full(labels, 1000), seed)[1]


def owned(counts):
    return [frozenset(np.flatnonzero(site)) for site in counts.T]


@pytest.fixture
def job(tmp_path):
    def build(kind, rows=ROWS, task=(), partition=(), **tables):
        path = tiny.save_rows(tmp_path / "rows.jsonl", rows)
        table = {
            "task": {"kind": "text-classification", "model": "org/model"} | dict(task),
            "data": {"path": str(path), "test_share": 0.3} | tables.pop("data", {}),
            "partition": {"kind": kind, "sites": 5} | dict(partition),
        }
        recipe = Recipe.model_validate(table | tables)
        return recipe, partition_data(recipe, Columns.labelled("text", recipe.task.label_columns))

    return build


def places(dealt):
    texts = dealt.rows["text"][:]
    return {texts[p["row"]]: (p["site"], p["split"]) for p in dealt.assignment().to_pylist()}


def test_rounding_is_right_on_average():
    shares = np.tile([0.05, 0.0, 0.7, 0.25], (20_000, 1))
    counts = whole_rows(shares, np.full(len(shares), 3), np.random.default_rng(0))
    assert counts.mean(axis=0) == pytest.approx([0.15, 0, 2.1, 0.75], abs=0.01)
    assert (np.abs(counts - 3 * shares) < 1).all()


@given(st.sampled_from(KINDS), st.integers(7, 40), st.integers(5, 25), st.integers(0, 99))
def test_every_row_is_dealt_and_no_site_is_tiny(kind, labels, sites, seed):
    sizes = np.random.default_rng(seed).integers(100, 400, labels)
    counts = draw_skew(PartitionSettings(kind=kind, sites=sites), sizes, seed)[1]
    assert counts.min() >= 0
    assert counts.sum(axis=1).tolist() == sizes.tolist()
    assert counts.sum(axis=0).min() >= 0.1 * sizes.sum() / sites


@pytest.mark.parametrize("alpha", [0.1, 10.0])
def test_dirichlet_shares_have_the_textbook_variance(alpha):
    shares = drawn(3000, kind="dirichlet", sites=10, alpha=alpha) / 1000
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.05)


def test_quantity_sizes_are_log_normal():
    settings = PartitionSettings(kind="quantity", sites=2000, sigma=0.7, min_share=0)
    sizes = draw_skew(settings, np.array([10**8]), 0)[1]
    assert np.log(sizes).std() == pytest.approx(0.7, rel=0.05)


def test_two_shards_are_at_most_two_labels():
    counts = drawn(10, kind="shards", sites=20)
    assert set(counts.sum(axis=0)) == {500}
    assert max(map(len, owned(counts))) == 2


@pytest.mark.parametrize(("labels", "each"), [(100, 30), (10, 3), (6, 2), (5, 2)])
def test_a_cluster_is_the_sites_with_the_same_labels(labels, each):
    held = owned(drawn(labels, kind="cluster", sites=20))
    groups = planted_groups(PartitionSettings(kind="cluster", sites=20), labels)
    assert Counter(map(tuple, groups)) == {(group,): 4 for group in range(5)}
    assert len(set(held)) == len(set(zip(held, map(tuple, groups), strict=True))) == 5
    assert set(map(len, held)) == {each}


def test_the_papers_tree_for_a_hundred_labels():
    held = owned(drawn(100, kind="multi-level", sites=20))
    paths = planted_groups(PartitionSettings(kind="multi-level", sites=20), 100)
    assert [len(set(tier)) for tier in zip(*paths, strict=True)] == [2, 5, 9]
    for mine, my_path in zip(held, paths, strict=True):
        for theirs, path in zip(held, paths, strict=True):
            shared_tiers = sum(a == b for a, b in zip(my_path, path, strict=True))
            assert len(mine & theirs) == [0, 19, 19 + 7, 19 + 7 + 3][shared_tiers]


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        (2, {"kind": "dirichlet", "alpha": 0.001}, "Raise partition.alpha"),
        (10, {"kind": "cluster", "labels_per_group": 1}, "must be from 2 to 10"),
        (2, {"kind": "cluster"}, "cannot all differ"),
        (10, {"kind": "cluster", "sites": 4}, "5 groups for 4 sites"),
        (6, {"kind": "multi-level"}, "needs 7 labels, and there are 6"),
        (10, {"kind": "multi-level", "labels_per_node": [1]}, "one number for each tier"),
        (1, {"kind": "quantity", "sites": 1001}, "1000 rows for 1001 sites"),
    ],
)
def test_a_partition_that_cannot_be_drawn(monkeypatch, labels, settings, message):
    monkeypatch.setattr("tasks.data.splitting.skews._MAX_DRAWS", 50)
    with pytest.raises(InputError, match=message):
        drawn(labels, **settings)


@pytest.mark.parametrize("kind", ["dirichlet", "shards", "cluster", "multi-level"])
def test_a_sites_test_rows_mirror_its_training_rows(job, kind):
    _, dealt = job(kind)
    assert dealt.assignment()["row"].to_pylist() == list(range(len(ROWS)))
    assert dealt.label_set() == [(str(label),) for label in range(10)]
    counts = Counter((int(n) % 10, *place) for n, place in places(dealt).items())
    totals = Counter((int(n) % 10, split) for n, (_, split) in places(dealt).items())
    for site, composition in dealt.composition().items():
        for label in range(10):
            assert composition.get(str(label), 0) == counts[label, site, "train"]
            share = counts[label, site, "train"] / totals[label, "train"]
            for split in ("validation", "test"):
                assert abs(counts[label, site, split] - share * totals[label, split]) < 1
    assert len(dealt.groups) == (5 if kind in ("cluster", "multi-level") else 0)


def test_the_seed_decides_the_partition_and_the_method_does_not(job):
    changes = [{}, {"method": {"name": "ditto"}}, {"seed": 1}]
    first, same, other = (job("dirichlet", **change)[1].fingerprint() for change in changes)
    assert first == same != other


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unit", [{}, {"unit": "patient"}])
def test_in_a_private_job_neither_the_seed_nor_other_units_move_a_unit(job, kind, unit):
    privacy = {"epsilon": 1.0} | unit
    before = places(job(kind, ROWS[:300], privacy=privacy)[1])
    more = [row | {"label": 0} for row in ROWS[300:450]] + ROWS[:300]
    after = places(job(kind, more, privacy=privacy, seed=1)[1])
    assert before.items() <= after.items()
    assert len({site for site, _ in before.values()}) == 5
    assert all(before[str(n)] == before[str(n - n % 3)] for n in range(300)) == bool(unit)


def test_a_private_job_follows_the_drawn_shares(job):
    _, dealt = job("cluster", privacy={"epsilon": 1.0})
    assert [len(labels) for labels in dealt.composition().values()] == [3] * 5


def test_a_site_root_refuses_a_private_partition_of_other_labels(job, tmp_path):
    PartitionRecord(*job("shards", privacy={"epsilon": 1.0})).add_to(tmp_path)
    PartitionRecord(*job("shards", ROWS[:500], privacy={"epsilon": 1.0})).require_same(tmp_path)
    with pytest.raises(InputError, match="the labels: was"):
        PartitionRecord(*job("shards", ROWS[:9], privacy={"epsilon": 1.0})).require_same(tmp_path)


def test_listed_labels_are_the_set_and_other_rows_are_dealt_too(job):
    _, dealt = job("shards", task={"labels": ["2", "1"]}, partition={"sites": 2})
    assert dealt.label_set() == [("1",), ("2",)]
    assert len(places(dealt)) == len(ROWS)


def test_labels_named_group_and_lang_are_only_labels(job):
    rows = [{"text": str(n), "group": n % 2, "lang": "EN"} for n in range(100)]
    _, dealt = job("dirichlet", rows, task={"label_columns": ["group", "lang"]})
    assert set().union(*dealt.composition().values()) == {"0, EN", "1, EN"}
    assert len({split for n, (_, split) in places(dealt).items() if int(n) % 2}) == 3
    assert dealt.language_set() == {""}


def test_the_label_can_name_the_site_under_the_users_own_header(job):
    rows = [{"text": str(n), "Ward": "ab"[n % 2]} for n in range(50)]
    data = {"columns": {"label": "ward"}}
    _, dealt = job("column", rows, partition={"column": "label"}, data=data)
    assert {site: list(held) for site, held in dealt.composition().items()} == {
        "a": ["a"],
        "b": ["b"],
    }
    with pytest.raises(InputError, match=r"no column 'lable'. Did you mean label\?"):
        job("iid", rows, data={"columns": {"lable": "ward"}})


def test_without_labels_the_language_stands_in(recipe, tmp_path):
    shards = ("partition.kind=shards", "partition.shards_per_site=1")
    held = partition_data(recipe(*shards), InstructionTask.columns).composition()
    assert sorted(map(list, held.values())) == [["de"], ["en"], ["es"]]
    path = tiny.save_rows(tmp_path / "rows.jsonl", [row | {"lang": ""} for row in tiny.rows()])
    with pytest.raises(InputError, match="180 of 180 rows have no lang"):
        partition_data(recipe(*shards, f"data.path={path}"), InstructionTask.columns)
