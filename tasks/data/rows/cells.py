"""Turns one stored value into what a row holds. Each function raises a `ValueError` if it can't."""

import ast
import json
import math
import re
import stat
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from tasks.data.images import MAX_IMAGE_BYTES, check_image

MAX_ROW_CHARACTERS = 10_000_000
ROW_TOO_LONG = f"the row has more than {MAX_ROW_CHARACTERS:,} characters."

_ZERO_FRACTION = re.compile(r"\.0+$")
_HALF_PAIR = re.compile("[\ud800-\udfff]")
_QUOTED = re.compile(r"""('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")(\s+(?=['"]))?""")
_LARGEST_FLOAT32 = 3.4e38
_INVISIBLE = "\ufeff\u200b\u200e\u200f\u2060\xa0 "  # what pasting from a page brings along
_IF_AN_ID = "An id without an ending is looked up only in a folder of images with one table."
_IF_WHOLE_COLUMN = ' If it is a whole column, save one object per row (pandas: orient="records").'


class Number(str):
    """A number as it was written or shown: 1.50 is an answer, not 1.5."""


class Unquoted(str):
    """A word such as NA, bare in a table that quotes only what it must. It is no label or id."""


class Absent(Unquoted):
    """The same in a table that quotes its text, as R does. It is no text either."""


@dataclass(frozen=True)
class Unusable:
    """A row that cannot be used, or a cell that is an error only if its column is read."""

    reason: str


def is_filled(value: Any) -> bool:
    if isinstance(value, float):
        return not math.isnan(value)
    is_empty = value is None or (isinstance(value, str | list) and not value)
    return not is_empty and not isinstance(value, Absent)


def as_text(value: Any, name: str) -> str:
    if type(value) is str and value.isascii():  # most cells, and quick to tell
        return value
    if isinstance(value, Unusable):
        raise ValueError(f"{name!r} {value.reason}")
    if isinstance(value, list | dict | bytes):
        fix = "" if isinstance(value, bytes) else _IF_WHOLE_COLUMN
        if name == "label" and isinstance(value, list):
            fix = " For several labels in a row, set task.multi_label = true."
        raise ValueError(f"{name!r} must be text, not {type(value).__name__}.{fix}")
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if half := _HALF_PAIR.search(text):
        raise ValueError(
            f"{name!r} holds {half[0]!a}, the half of an emoji or of another pair. Remove it."
        )
    return text if is_filled(value) else ""


def as_name(value: Any, name: str) -> str:
    """For labels and ids, which must agree between files that different programs wrote."""
    text = "" if isinstance(value, Unquoted) else as_text(value, name)
    if isinstance(value, float | Decimal | Number):  # one gap turns a whole column into floats
        return _ZERO_FRACTION.sub("", text)
    return unicodedata.normalize("NFC", text.strip().strip(_INVISIBLE))


def is_list(value: Any) -> bool:
    """Or the text of one, as a table holds it."""
    if isinstance(value, str) and value.lstrip().startswith("[") and value.rstrip().endswith("]"):
        with suppress(ValueError):
            value = as_list(value, "")
    return isinstance(value, list)


def as_list(value: Any, name: str) -> list[Any]:
    """Text may be JSON, or a list as Python and NumPy print it."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value, parse_int=Number, parse_float=Number)
    if isinstance(value, str):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            value = ast.literal_eval(_with_commas(value.strip()))
    if not isinstance(value, list):
        raise ValueError(f"{name!r} must be a list.")
    return value


def _with_commas(text: str) -> str:
    """NumPy prints none, and Python would join the neighbouring strings into one."""
    return _QUOTED.sub(lambda found: found[1] + "," * bool(found[2]), text)


def as_number(value: Any, name: str) -> str:
    """One text for 5, 5.0 and " 5", which `float` reads. A missing value is empty."""
    if not (text := as_name(value, name)):
        return ""
    try:
        number = float(text)
    except ValueError:
        fix = " Write a decimal point, and nothing between thousands." if "," in text else ""
        raise ValueError(f"{name!r} must be a number, not {text[:40]!r}.{fix}") from None
    if not abs(number) <= _LARGEST_FLOAT32:
        raise ValueError(f"{name!r} must be a number within ±3.4e38, not {text[:40]!r}.")
    return repr(number or 0.0).removesuffix(".0")  # -0 is 0


def as_image(value: Any, name: str, folder: Path) -> bytes:
    if isinstance(value, dict):
        value = value.get("bytes") or value.get("path")
    if not value or isinstance(value, Unquoted):
        return b""
    if isinstance(value, str):
        value = _image_file(folder, value.strip())
    if not isinstance(value, bytes):
        raise ValueError(f"{name!r} must be an image file or its path, not {type(value).__name__}.")
    try:
        check_image(value)
    except ValueError as error:
        raise ValueError(f"the image {error}") from None
    return value


def _image_file(folder: Path, written: str) -> bytes:
    path = folder / written
    try:
        if "\\" in written and not path.exists():  # the table was made on Windows
            path = folder / written.replace("\\", "/")
        facts = path.stat()
        if not stat.S_ISREG(facts.st_mode) or not 0 < facts.st_size <= MAX_IMAGE_BYTES:
            raise ValueError(f"the image {path} must be a file of 1 to {MAX_IMAGE_BYTES:,} bytes.")
        return path.read_bytes()
    except OSError as error:
        cause = f"cannot read the image {str(path)[:300]}: {error.strerror}."
        raise ValueError(cause if path.suffix else f"{cause} {_IF_AN_ID}") from None
