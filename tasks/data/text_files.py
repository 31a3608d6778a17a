"""Opens a text file, packed or not, in whichever encoding a spreadsheet or an editor saved it."""

import codecs
import gzip
import io
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedloom.errors import InputError, first_line

_CHUNK = 2**20
_STARTS = {  # UTF-32's mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")
_WESTERN_UTF8 = re.compile(rb"(\xc3|\xe2\x80)[\x80-\xbf]")  # accents, dashes and quotes
# Western words have few accents in a row, and other scripts have nothing else.
_OTHER_SCRIPT = re.compile(rb"([\xc0-\xff])(?!\1)[\xc0-\xff]{4}|[\x81\x8d\x8f\x90\x9d]")
_LETTERS_SHOWN = 12


@contextmanager
def open_text(path: Path, notes: list[str], newline: str | None = None) -> Iterator[IO[str]]:
    try:
        with path.open("rb") as stored:
            is_packed = stored.peek(2).startswith(b"\x1f\x8b")
            raw: Any = gzip.GzipFile(fileobj=stored) if is_packed else stored
            encoding = _encoding(raw, path, notes)
            raw.seek(0)
            # Undecodable bytes are kept as surrogates, so that the row's check can name the line.
            yield io.TextIOWrapper(raw, encoding, errors="surrogateescape", newline=newline)
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error


def _encoding(raw: IO[bytes], path: Path, notes: list[str]) -> str:
    sample = raw.read(_CHUNK)
    for start, encoding in _STARTS.items():
        if sample.startswith(start):
            return encoding
    if sample.startswith((b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is a workbook, archive or Parquet file. Correct its ending.")
    if 0 in sample[:2]:
        return "utf-16-le" if sample[0] else "utf-16-be"

    while sample and sample.isascii():
        sample = raw.read(_CHUNK)
    sample += raw.readline(_CHUNK)  # so that it does not end within a character
    text = sample.decode(errors="surrogateescape")
    undecoded = len(_UNDECODED.findall(text))
    decoded = len(text) - len(text.encode("ascii", "ignore")) - undecoded
    # Hardly any Windows text is also valid UTF-8, so a mixture is a damaged UTF-8 file.
    if undecoded <= decoded or _WESTERN_UTF8.search(sample) or _OTHER_SCRIPT.search(sample):
        return "utf-8"
    # Letters and not words, since a site logs the note.
    unusual = Counter(letter for letter in sample.decode("cp1252") if not letter.isascii())
    shown = " ".join(letter for letter, _ in unusual.most_common(_LETTERS_SHOWN))
    notes.append(
        f"It is not UTF-8, and was read as Windows-1252, which gives {shown}. If your text has "
        "other letters, save it as UTF-8."
    )
    return "cp1252"
