"""Opens a text file, packed or not, as UTF-8 or as its owner says."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from fedloom.errors import InputError, first_line

_NAME_IT = (
    "Save the file as UTF-8, or name its encoding in data.encoding (for a command: with "
    "--encoding; at a site: in site.toml), such as windows-1252, or utf-16 for Excel's Unicode "
    "Text. If it is a workbook, archive or Parquet file, correct its ending."
)


@contextmanager
def open_text(path: Path, encoding: str | None, newline: str | None = None) -> Iterator[IO[str]]:
    try:
        with path.open("rb") as stored:
            is_packed = stored.peek(2).startswith(b"\x1f\x8b")  # browsers unpack, and keep .gz
            raw: Any = gzip.GzipFile(fileobj=stored) if is_packed else stored
            start, name = raw.peek(8)[:8], codecs.lookup(encoding or "utf-8").name
            # These two would decode without an error, and to other text than was written.
            if start.startswith(codecs.BOM_UTF8) and "utf-8" not in name:
                raise InputError(f"{path} is marked as UTF-8, but data.encoding is {encoding}.")
            if "\0" in start.decode(name, "ignore"):
                raise InputError(f"{path} is not {encoding or 'UTF-8'} text. {_NAME_IT}")
            file = io.TextIOWrapper(raw, name, newline=newline)
            try:
                yield file
            except UnicodeDecodeError as error:
                offset = max(raw.tell() - len(error.object) + error.start, 0)
                raw.seek(0)
                line = raw.read(offset).count(b"\n") + 1
                raise InputError(
                    f"{path}, line {line}: this is not {encoding or 'UTF-8'} text "
                    f"(byte {error.object[error.start]:#04x}). {_NAME_IT}"
                ) from None
    except UnicodeError as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}. {_NAME_IT}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {first_line(error)}") from error
