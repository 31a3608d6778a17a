"""Reads the results in a folder by their file formats alone, so that it suits any commit."""

import csv
import hashlib
import json
import re
import sqlite3
import tomllib
from contextlib import closing

import safetensors
from pyarrow import parquet

_TIMES = re.compile(r"(.*_)?seconds|time")
_SITE_SETTINGS = re.compile(r"/jobs/[^/]+/(terms.json|site.toml)$")  # written anew at every start
_COVER_TIMES = {"hash", "previous", "reply"}  # digests in an audit log


def read_folder(folder):
    """In the order in which a change spreads, so that the first difference is near its cause."""
    paths = [path for path in folder.rglob("*") if path.is_file() and path.suffix in _READERS]
    paths = [path for path in paths if not _SITE_SETTINGS.search(str(path))]
    paths.sort(key=lambda path: (list(_READERS).index(path.suffix), len(path.parts), path))
    return {str(path.relative_to(folder)): _READERS[path.suffix](path) for path in paths}


def flattened(value, place=""):
    """Yields the place and value of each leaf, but for times."""
    if isinstance(value, dict | list | tuple) and value:
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            if not _TIMES.fullmatch(str(key)):
                yield from flattened(part, f"{place}/{key}" if place else str(key))
    else:
        yield place, value


def _digest(content):
    return hashlib.sha256(content).hexdigest()[:16]


def _lines(path):
    lines = [json.loads(line) for line in path.read_bytes().splitlines()]
    if path.name != "audit.jsonl":
        return lines
    asked = [line for line in lines if line["event"] != "probe"]  # their number depends on timing
    return [{key: line[key] for key in line if key not in _COVER_TIMES} for line in asked]


def _table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _columns(path):
    columns = parquet.read_table(path).to_pydict()
    return {name: _digest(repr(cells).encode()) for name, cells in columns.items()}


def _tensors(path):
    return {
        name: f"{tensor['dtype']} {tensor['shape']} {_digest(tensor['data'])}"
        for name, tensor in sorted(safetensors.deserialize(path.read_bytes()))
    }


def _store(path):
    """Of a site, the ledger and the digests by which it knows a repeated request."""
    with closing(sqlite3.connect(path)) as store:
        if not store.execute("SELECT 1 FROM sqlite_master WHERE name = 'ledger'").fetchall():
            return {}
        events = store.execute("SELECT data, event FROM ledger ORDER BY number").fetchall()
        requests = store.execute("SELECT stage, round, digest FROM requests ORDER BY number")
        return {
            "ledger": [json.loads(event) | {"data": data} for data, event in events],
            "requests": [" ".join(map(str, request)) for request in requests],
        }


_READERS = {
    ".toml": lambda path: tomllib.loads(path.read_text()),
    ".parquet": _columns,
    ".jsonl": _lines,
    ".sqlite": _store,
    ".safetensors": _tensors,
    ".json": lambda path: json.loads(path.read_text()),
    ".csv": _table,
}
