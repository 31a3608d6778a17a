"""What the supervisors ask of their state folder, and do to it, before they start anything."""

import errno
import os
import socket
import stat
from types import SimpleNamespace

import pytest

from fedloom.errors import InputError
from fedloom_api.daemons import state_folder
from fedloom_api.daemons.service import Service
from fedloom_api.daemons.state_folder import AT_COORDINATOR, AT_SITE, close_secrets, prepare
from fedloom_cli.main import main
from tests.support.tools import require_tool


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def mount(monkeypatch):
    def mount(folder, kind):
        table = {"/": "ext4", str(folder): kind, f"{folder}-beside": "xfs"}
        mounts = [SimpleNamespace(mountpoint=path, fstype=fs) for path, fs in table.items()]
        monkeypatch.setattr(state_folder.psutil, "disk_partitions", lambda all: mounts)

    return mount


@pytest.fixture
def refusal(kits, capsys, monkeypatch):
    monkeypatch.setattr(Service, "ticks", lambda *_: pytest.fail("it started"))

    def start(role):
        if role == "coordinator":
            require_tool("nginx")
        assert main([role, str(kits.site("north") if role == "site" else kits.coordinator)]) == 2
        return capsys.readouterr().err

    return start


@pytest.mark.parametrize(("before", "after"), [(0o755, 0o700), (0o777, 0o700), (0o1777, 0o1777)])
def test_an_open_folder_is_closed_unless_it_is_everyones(tmp_path, before, after):
    (run := tmp_path / "run").mkdir()
    run.chmod(0o775)
    tmp_path.chmod(before)
    prepare(run, AT_SITE)
    assert (mode(tmp_path), mode(run), list(run.iterdir())) == (after, 0o700, [])


def test_what_a_service_writes_is_its_own_in_any_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    with Service(tmp_path).held(AT_SITE):
        (tmp_path / "during").touch()
    (tmp_path / "after").touch()
    assert mode(tmp_path / "during") == 0o600
    assert mode(tmp_path / "after") & 0o044  # the caller's umask is back


def test_a_run_folder_that_another_user_made_is_refused(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: tmp_path.stat().st_uid + 1)
    with pytest.raises(InputError, match="cannot be closed to other users"):
        prepare(tmp_path / "run", AT_SITE)


def test_a_key_is_closed_to_all_but_its_group(tmp_path):
    (key := tmp_path / "site.key").touch()
    key.chmod(0o644)
    close_secrets(key, tmp_path / "absent")
    assert mode(key) == 0o640


@pytest.mark.parametrize(
    ("role", "found", "needed"), [("coordinator", (3, 34, 1), "3.35"), ("site", (3, 7, 17), "3.9")]
)
def test_an_old_sqlite_is_named(refusal, monkeypatch, role, found, needed):
    monkeypatch.setattr("sqlite3.sqlite_version_info", found)
    assert f"needs SQLite {needed} or newer" in refusal(role)


def test_a_coordinator_on_nfs_is_refused(kits, refusal, mount):
    mount(kits.coordinator, "nfs4")
    assert "is on nfs4. Flower's SuperLink keeps its database in SQLite's WAL" in refusal(
        "coordinator"
    )


def test_only_the_folders_own_mount_counts(tmp_path, mount):
    for name in ("share", "share-beside"):
        (tmp_path / name).mkdir()
    (tmp_path / "link").symlink_to("share")
    mount(tmp_path / "share", "nfs")
    assert "is on nfs" in state_folder.examine_file_system(tmp_path / "link", AT_SITE)
    assert state_folder.examine_file_system(tmp_path / "share-beside", AT_COORDINATOR) is None


@pytest.mark.parametrize(
    ("owner", "call", "lack"),
    [
        (state_folder.fcntl, "flock", "lock files"),
        (state_folder.fcntl, "lockf", "lock files"),
        (socket.socket, "bind", "hold a Unix socket"),
    ],
)
def test_a_site_names_what_its_share_cannot_do(
    kits, refusal, mount, monkeypatch, owner, call, lack
):
    def unsupported(*arguments):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    mount(kits.site("north"), "cifs")
    monkeypatch.setattr(owner, call, unsupported)
    assert f"is on cifs, which cannot {lack}" in refusal("site")
