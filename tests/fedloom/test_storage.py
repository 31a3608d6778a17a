import sqlite3

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedloom.errors import InputError
from fedloom.messages.wire import from_array_record, to_array_record
from fedloom.storage import database
from fedloom.storage.database import Database
from fedloom.storage.files import folder_name, replacing_folder
from fedloom.tensors import Snapshot

TENSORS = {
    "half": torch.tensor([[1.5, -2.0], [3e38, 1e-30]], dtype=torch.bfloat16).T,
    "scalar": torch.tensor(3.0),
    "whole": torch.arange(500),
}


def test_tensors_cross_the_wire_exactly_including_bfloat16():
    torch.testing.assert_close(from_array_record(to_array_record(TENSORS)), TENSORS, rtol=0, atol=0)


def test_a_snapshot_larger_than_one_chunk_survives_reopening(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_CHUNK_BYTES", 100)
    store = Database(tmp_path / "db", (), 1)
    with store.transaction():
        store.put("one", Snapshot({"loss": 0.1 + 0.2}, {"a": TENSORS, "empty": {}}))
    store.close()
    loaded = Database(tmp_path / "db", (), 1).get("one")
    assert loaded.values == {"loss": 0.1 + 0.2}
    torch.testing.assert_close(loaded.tensors, {"a": TENSORS, "empty": {}}, rtol=0, atol=0)


def test_equal_tensors_are_stored_once_and_dropped_ones_free_the_disk(tmp_path):
    megabyte = {"x": torch.ones(250_000)}
    store = Database(tmp_path / "db", (), 1)
    with store.transaction():
        store.put("one", Snapshot({}, dict.fromkeys("abcd", megabyte)))
    assert 1e6 < (tmp_path / "db").stat().st_size < 1.4e6
    with store.transaction():
        store.drop("one")
    assert (tmp_path / "db").stat().st_size < 2e5


def test_a_failed_transaction_changes_nothing(tmp_path):
    store = Database(tmp_path / "db", (), 1)

    def write(value, statement):
        with store.transaction():
            store.put("one", Snapshot({"value": value}))
            store.query(statement)

    write("old", "SELECT 1")
    with pytest.raises(sqlite3.Error):
        write("new", "nonsense")
    assert store.get("one").values == {"value": "old"}


def test_a_newer_format_is_refused(tmp_path):
    Database(tmp_path / "db", (), 2).close()
    with pytest.raises(InputError, match="has format 2"):
        Database(tmp_path / "db", (), 1)


def test_a_folder_is_replaced_whole_or_not_at_all(tmp_path):
    def write(name, text):
        with replacing_folder(tmp_path / "adapter") as folder:
            (folder / name).write_text(text)

    write("old", "")
    with pytest.raises(TypeError):
        write("broken", None)
    assert [path.name for path in (tmp_path / "adapter").iterdir()] == ["old"]
    write("new", "")
    assert [path.name for path in tmp_path.rglob("*")] == ["adapter", "new"]


@given(st.lists(st.text("./\\%2Eaé ", min_size=1, max_size=5), min_size=2, max_size=2, unique=True))
def test_site_names_get_distinct_folders_that_are_not_paths(names):
    first, second = map(folder_name, names)
    assert first != second
    assert "/" not in first
    assert not first.startswith(".")
