"""Keeps other users from a service's files, and finds out whether their file system will do."""

import fcntl
import logging
import os
import socket
import sqlite3
import stat
import tempfile
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedloom.errors import InputError
from fedloom.flower.internals import socket_address

_NETWORK_FILE_SYSTEMS = {"nfs", "nfs4", "cifs", "smb3", "fuse.glusterfs", "fuse.sshfs"}

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SqliteUse:
    user: str
    oldest: tuple[int, int]
    writes_ahead: bool  # WAL needs shared memory, which SQLite does not support over a network


AT_SITE = SqliteUse("A site", (3, 9), writes_ahead=False)  # for JSON
AT_COORDINATOR = SqliteUse("Flower's SuperLink", (3, 35), writes_ahead=True)  # for RETURNING


def prepare(run: Path, sqlite: SqliteUse) -> None:
    """`run` is the service's own folder within the state folder. Raises OSError too."""
    require_sqlite(sqlite)
    state = run.parent
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    # One that is another's, as a Kubernetes volume is, or everyone's, as /tmp is, stays as it is.
    if state.stat().st_uid == os.geteuid() and not state.stat().st_mode & stat.S_ISVTX:
        _close(state, stat.S_IRWXG | stat.S_IRWXO)
    run.mkdir(mode=0o700, exist_ok=True)
    if doubt := examine_file_system(run, sqlite):
        _log.warning("%s", doubt)
    if run.stat().st_uid != os.geteuid() or not _close(run, stat.S_IRWXG | stat.S_IRWXO):
        raise InputError(
            f"{run} cannot be closed to other users. If it belongs to one, run as that user or "
            "delete it, as it holds nothing to keep. Else its file system has no permissions: "
            "choose another folder with --state."
        )


def close_secrets(*paths: Path) -> None:
    """Their group keeps its access, which is how systemd and Kubernetes hand over a kit."""
    for path in filter(Path.exists, paths):
        if not _close(path, stat.S_IRWXO):
            _log.warning("Every user can read %s. Have its owner run chmod o= on it.", path)


def require_sqlite(sqlite: SqliteUse) -> None:
    with closing(sqlite3.connect(":memory:")) as database, suppress(sqlite3.OperationalError):
        database.execute("SELECT json('1')")
        if sqlite3.sqlite_version_info >= sqlite.oldest:
            return
    raise InputError(
        f"{sqlite.user} needs SQLite {'.'.join(map(str, sqlite.oldest))} or newer, with its JSON "
        f"functions, and this Python uses {sqlite3.sqlite_version}. Use the container image, or a "
        "Python that brings its own SQLite, as uv's and conda's do."
    )


def examine_file_system(folder: Path, sqlite: SqliteUse) -> str | None:
    """Raises if the folder will not do. Returns what speaks against one that will."""
    kind = _file_system(folder)
    where, advice = f"{folder} is on {kind}", "Keep the state on a local disk or a block volume."
    is_remote = kind in _NETWORK_FILE_SYSTEMS
    if is_remote and sqlite.writes_ahead:
        raise InputError(
            f"{where}. {sqlite.user} keeps its database in SQLite's WAL mode, which does not work "
            f"over a network. {advice}"
        )
    with tempfile.NamedTemporaryFile(dir=folder) as probe:
        for what, attempt in (("lock files", _try_locks), ("hold a Unix socket", _try_socket)):
            try:
                attempt(Path(probe.name))
            except OSError as error:
                raise InputError(
                    f"{where}, which cannot {what} ({error.strerror}). {advice}"
                ) from None
    if is_remote:
        return f"{where}, where a lost lock can damage an SQLite database. {advice}"
    return None


def _try_locks(path: Path) -> None:
    for lock in (fcntl.flock, fcntl.lockf):  # ours, and SQLite's
        with path.open("ab") as file:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _try_socket(beside: Path) -> None:
    path = beside.with_suffix(".sock")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(socket_address(path))
    path.unlink()


def _file_system(folder: Path) -> str:
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    above = (folder.resolve(), *folder.resolve().parents)
    return str(next((kinds[path] for path in above if path in kinds), "a file system"))


def _close(path: Path, permissions: int) -> bool:
    """Whether the path is now without them."""
    if (mode := path.stat().st_mode) & permissions:
        with suppress(OSError):
            path.chmod(stat.S_IMODE(mode) & ~permissions)
            _log.info("Closed %s to other users.", path)
    return not path.stat().st_mode & permissions
