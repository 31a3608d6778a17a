"""Opens a text file, packed or not: as UTF-8, or as its byte-order mark or its owner says."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedloom.errors import InputError, first_line

_MARKS = {  # UTF-32's begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NAME_IT = (
    "Save the file as UTF-8, or name its encoding, such as windows-1252, windows-1250 or "
    "utf-16-le, in data.encoding (for a command: with --encoding; at a site: in site.toml)."
)


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[IO[str]]:
    try:
        with path.open("rb") as stored:
            is_packed = stored.peek(2).startswith(b"\x1f\x8b")
            raw: Any = gzip.GzipFile(fileobj=stored) if is_packed else stored
            start = raw.peek(4)[:4]
            if start in (b"PK\x03\x04", b"PAR1", b"\xd0\xcf\x11\xe0"):
                raise InputError(
                    f"{path} is a workbook, archive or Parquet file. Correct its ending."
                )
            marked = (name for mark, name in _MARKS.items() if start.startswith(mark))
            encoding = next(marked, encoding)
            if encoding is None and 0 in start[:2]:  # valid UTF-8, and yet no text
                raise InputError(f"{path} is not UTF-8 text. {_NAME_IT}")
            text = io.TextIOWrapper(raw, encoding or "utf-8", newline=newline)
            try:
                yield text
            except UnicodeDecodeError as error:
                raise InputError(
                    f"{path}, line {_line_of(error, raw)}: this is not {encoding or 'UTF-8'} text "
                    f"(byte {error.object[error.start]:#04x}). {_NAME_IT}"
                ) from None
    except UnicodeError as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. {_NAME_IT}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error


def _line_of(error: UnicodeDecodeError, raw: IO[bytes]) -> int:
    offset = raw.tell() - len(error.object) + error.start
    raw.seek(0)
    return raw.read(max(offset, 0)).count(b"\n") + 1
