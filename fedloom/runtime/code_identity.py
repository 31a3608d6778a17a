"""Tells whether two processes run the same Fedloom source.

Flower's local SuperLink outlives `flwr run`, and its Ray workers import from the folder in which
it was first started, ahead of the app bundle. Without this check, a run from a second checkout
would quietly train with the first one's code.
"""

import hashlib
from functools import cache
from pathlib import Path

SOURCE_ROOT = Path(__file__).resolve().parents[2]
_PACKAGES = ("client_app", "fedloom", "strategies", "tasks")


@cache
def code_digest() -> str:
    digest = hashlib.sha256()
    for package in _PACKAGES:
        for path in sorted((SOURCE_ROOT / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
