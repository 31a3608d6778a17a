"""Rows that each hold a marker, and a search for it in every file of a folder."""

import csv
import gzip
import io
import sqlite3
import zipfile
from base64 import b64encode
from contextlib import closing, suppress

import pyarrow as pa
from PIL import Image, PngImagePlugin
from pyarrow import parquet

from tests.support import labelled, tiny

MARKER = "Qzxv7"  # short, since a tiny model reads a token a byte
_TEXTS = [MARKER, MARKER.lower()]
# Base64 writes bytes in three ways, by their place in a group of three.
_ENCODED = [b64encode(b"-" * shift + 3 * MARKER.encode())[4:16] for shift in range(3)]
_FORMS = [*(text.encode(how) for text in _TEXTS for how in ("utf-8", "utf-16-le")), *_ENCODED]


def marked_png(label, seed):
    file, text = io.BytesIO(), PngImagePlugin.PngInfo()
    text.add_text("patient", 3 * MARKER)
    Image.open(io.BytesIO(labelled.png(label, seed))).save(file, "PNG", pnginfo=text)
    return file.getvalue()


def save_marked_rows(folder, kind):
    """The marker is in each row's content and in its patient's id."""
    if kind == "instruction":
        rows = [row | {"input": f"{MARKER} {row['input']}"} for row in tiny.rows(30)]
    elif kind.startswith("text"):
        rows = [row | {"text": f"{MARKER} {row['text']}"} for row in labelled.texts()]
    elif kind == "token-classification":
        rows = [
            {"tokens": [MARKER, *r["tokens"]], "tags": ["O", *r["tags"]]} for r in labelled.tagged()
        ]
    elif kind == "preference":
        rows = [row | {"prompt": f"{MARKER} {row['prompt']}"} for row in labelled.pairs()]
    elif kind == "table":
        rows = list(csv.DictReader(labelled.patients_as_csv().splitlines()))
    else:
        labels = list(labelled.TOPICS) * 30
        rows = [{"image": marked_png(label, n), "label": label} for n, label in enumerate(labels)]
    rows = [row | {"group": f"{MARKER}-{number // 2}"} for number, row in enumerate(rows)]
    parquet.write_table(pa.Table.from_pylist(rows), folder / "marked.parquet", compression="gzip")
    return folder / "marked.parquet"


def files_with_rows(folder):
    """Those that hold the marker, an image, or an image's features."""
    found = []
    for path in filter(lambda path: path.is_file(), sorted(folder.rglob("*"))):
        content = b"\n".join([str(path.relative_to(folder)).encode(), *_contents(path)])
        if any(form in content for form in (*_FORMS, b"\x89PNG", b"TABLE features")):
            found.append(str(path.relative_to(folder)))
    return found


def _contents(path):
    yield (raw := path.read_bytes())
    if raw.startswith(b"PAR1"):
        yield repr(parquet.read_table(path).to_pylist()).encode()
    elif raw.startswith(b"SQLite format 3"):
        # From the bytes: opening the file would roll back what a killed job left.
        with closing(sqlite3.connect(":memory:")) as database, suppress(sqlite3.DatabaseError):
            database.deserialize(raw)
            tables = database.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
            for (table,) in tables.fetchall():
                yield repr(database.execute(f"SELECT * FROM {table}").fetchall()).encode()
    elif raw.startswith(b"\x1f\x8b"):
        yield gzip.decompress(raw)
    elif raw.startswith(b"PK\x03\x04"):
        with zipfile.ZipFile(path) as archive:
            yield from map(archive.read, archive.namelist())
