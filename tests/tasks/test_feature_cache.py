import sqlite3
from contextlib import closing
from unittest import mock

import pytest
import torch

from tasks.models.feature_cache import FeatureCache

VECTORS = torch.eye(400)


def computed(folder, maker="model"):
    """How many of 20 images went through the tower. Their features must be right in any case."""
    cache, tower = FeatureCache(folder, maker), mock.Mock(side_effect=lambda i: VECTORS[i[0]])
    found = [cache.features(bytes([number]), tower) for number in range(20)]
    assert torch.equal(torch.stack(found), VECTORS[:20])
    return tower.call_count


def test_features_are_kept_for_their_maker_only(tmp_path):
    assert [computed(tmp_path), computed(tmp_path), computed(tmp_path, "other")] == [20, 0, 20]


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"junk" * 99, lambda b: b[: len(b) // 2], lambda b: b[:8192].ljust(len(b), b"x")],
)
def test_a_damaged_file_is_made_again(tmp_path, damage):
    computed(tmp_path)
    [file] = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [computed(tmp_path), computed(tmp_path)] == [20, 0]


@pytest.mark.parametrize("value", [bytes(1600), b"\xff" * 1600, b"odd", b"", None])
def test_a_damaged_entry_is_made_again(tmp_path, value):
    computed(tmp_path)
    with closing(sqlite3.connect(next(tmp_path.iterdir()), isolation_level=None)) as cache:
        cache.execute("UPDATE features SET value = ? WHERE rowid = 3", [value])
    assert [computed(tmp_path), computed(tmp_path)] == [1, 0]


def test_a_full_disk_only_costs_time(tmp_path, monkeypatch, caplog):
    connect = sqlite3.connect

    def with_little_room(*arguments, **options):
        (cache := connect(*arguments, **options)).execute("PRAGMA max_page_count = 6")
        return cache

    monkeypatch.setattr(sqlite3, "connect", with_little_room)
    assert computed(tmp_path) == 20
    assert caplog.text.count("disk is full") == 1
    assert 0 < computed(tmp_path) < 20


def test_a_folder_that_cannot_be_made_only_costs_time(tmp_path):
    (tmp_path / "file").touch()
    assert computed(tmp_path / "file" / "features") == 20
