"""Turns a column's text into numbers, days or names, as people save them."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedloom.recipe.table import Kind
from tasks.data.labels import name_key
from tasks.data.rows.cells import as_name

Floats = NDArray[np.float64]
Marks = NDArray[np.bool_]

LARGEST = 1e30
_SAMPLE = 20_000  # cells, evenly spread, that tell a column's kind
# From R, Python, SAS, databases and spreadsheets. "None" and "-" are values of some categories.
_NO_VALUE = ("", "na", "n/a", "n.a", "<na>", "nan", "nat", "null", "\\n", "#n/a", "?", ".")
NO_NUMBER = (*_NO_VALUE, "n.a.", "none", "missing", "unknown", "-", "--", "–", "—")
_EVENTS = {
    **dict.fromkeys(("1", "yes", "y", "true", "event", "dead", "died", "death", "deceased"), 1.0),
    **dict.fromkeys(("0", "no", "n", "false", "censored", "alive", "living"), 0.0),
}
_GAP = " '’\u00a0\u202f\u2009"  # between thousands
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_TIME = r"(?:[T ]\d{1,2}:\d{2}.*)?"
_DATE = re.compile(
    rf"(\d{{1,4}}|[a-z]{{3,9}})(?:([-/.]) ?| |(?<=\d)(?=[a-z]))(\d{{1,2}}|[a-z]{{3,9}})"
    rf"(?:[-/.,] ?| |(?<=[a-z]))(\d{{1,4}}){_TIME}",
    re.IGNORECASE,
)
_EPOCH = date(1970, 1, 1).toordinal()


@dataclass(frozen=True)
class Readings:
    """A column read in two ways: with a decimal point and a comma, or month first and day first.

    A cell is NaN in a way that does not fit it.
    """

    first: Floats
    second: Floats
    is_filled: Marks

    @property
    def is_bad(self) -> Marks:
        return self.is_filled & np.isnan(self.first) & np.isnan(self.second)

    @property
    def is_doubtful(self) -> Marks:
        if self.first is self.second:
            return np.zeros(len(self.first), bool)
        found: Marks = abs(self.first - self.second) > 0
        return found

    @property
    def evidence(self) -> set[int]:
        """The ways that some cell can only be read in."""
        unfit = np.isnan(self.first), np.isnan(self.second)
        return {way for way in (0, 1) if (unfit[1 - way] & ~unfit[way]).any()}

    def values(self, way: int) -> Floats:
        one, other = (self.second, self.first) if way else (self.first, self.second)
        return (one if one is other else np.where(np.isnan(one), other, one)) + 0.0  # not -0


def renamed(cells: pa.Array, names: Mapping[str, str]) -> pa.Array:
    by_key = {name_key(own): name for own, name in names.items()}
    return _by_value(cells, lambda text: by_key.get(name_key(text), text)) if names else cells


def as_names(cells: pa.Array) -> pa.Array:
    """With "" for a missing one."""

    def name(text: str) -> str:
        return "" if name_key(own := as_name(text, "")) in _NO_VALUE else own

    return _by_value(cells, name)


def readings(cells: pa.Array, kind: Kind, has_commas: bool = True) -> Readings:
    """Unless the file `has_commas` in some number, a point is a decimal point."""
    if kind not in ("date", "event"):
        return _numbers(cells, has_commas)
    coded = cells.cast("string").fill_null("").dictionary_encode()
    texts = [as_name(text, "") for text in coded.dictionary.to_pylist()]
    read = _days if kind == "date" else lambda text: (_EVENTS.get(name_key(text), np.nan),) * 2
    found = np.array([(*read(t), t.lower() not in NO_NUMBER) for t in texts]).reshape(-1, 3)
    first, second, is_filled = found[coded.indices.to_numpy()].T
    return Readings(first, second, is_filled > 0)


def has_comma(cells: pa.Array) -> bool:
    if not pa.types.is_string(cells.type):
        return False
    text = cells.buffers()[2]  # all cells end to end, which is far quicker to search
    return text is not None and b"," in text.to_pybytes()


def likely_kind(cells: pa.Array) -> Kind:
    """That of most cells, so that a stray word among numbers is named as an error."""
    cells = cells.drop_null()
    cells = cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE + 1))
    numbers = _numbers(cells, has_comma(cells))
    if 2 * numbers.is_bad.sum() < (filled := numbers.is_filled.sum()):
        return "number"
    counts = pc.value_counts(cells.cast("string")).to_pylist()
    dated = sum(one["counts"] for one in counts if _DATE.fullmatch(one["values"].strip()))
    return "date" if 2 * dated > filled else "category"


def as_date(days: float) -> str:
    return date.fromordinal(min(max(round(days) + _EPOCH, 1), date.max.toordinal())).isoformat()


def _by_value(cells: pa.Array, change: Callable[[str], str]) -> pa.Array:
    coded = cells.cast("string").fill_null("").dictionary_encode()
    return pa.array(map(change, coded.dictionary.to_pylist()), "string").take(coded.indices)


def _numbers(cells: pa.Array, has_commas: bool) -> Readings:
    if not (has_commas and pa.types.is_string(cells.type)):
        with suppress(pa.ArrowInvalid):
            values = cells.cast("float64", safe=False).to_numpy(zero_copy_only=False)
            usable = np.where(abs(values) <= LARGEST, values, np.nan)
            return Readings(usable, usable, ~np.isnan(values))
    coded = cells.fill_null("").dictionary_encode()
    text = pc.utf8_trim(pc.utf8_lower(coded.dictionary), f"{_GAP}\t\r\n\ufeff\u200b")
    is_filled = ~pc.is_in(text, pa.array(NO_NUMBER)).to_numpy(zero_copy_only=False)
    text = pc.replace_substring(pc.utf8_rtrim(text, f"%{_GAP}"), "−", "-")
    first = _with_mark(text, ".", ",")
    second, rows = _with_mark(text, ",", ".") if has_commas else first, coded.indices.to_numpy()
    return Readings(first[rows], second[rows], is_filled[rows])


def _with_mark(text: pa.Array, mark: str, thousands: str) -> Floats:
    gap = f"[{thousands}{_GAP}]"
    whole = rf"([1-9]\d{{0,2}}({gap}\d{{3}})+|\d+)"
    fits = pc.match_substring_regex(
        text, rf"^[+-]?({whole}([{mark}]\d*)?|[{mark}]\d+)(e[+-]?\d+)?$"
    )
    plain = pc.replace_substring_regex(pc.if_else(fits, text, None), gap, "")
    values = pc.replace_substring(plain, mark, ".").cast("float64").to_numpy(zero_copy_only=False)
    return np.where(abs(values) <= LARGEST, values, np.nan)


def _days(text: str) -> tuple[float, float]:
    """Since 1970, month first and day first. A year needs its four digits."""
    if not (found := _DATE.fullmatch(unicodedata.normalize("NFKC", text))):
        return np.nan, np.nan
    one, mark, two, three = found.groups()
    if len(one) == 4 and one.isdigit():
        return (_day(one, two, three),) * 2
    ways = _day(three, one, two), _day(three, two, one)
    if mark == "." or not (one + two).isdigit():  # these leave no doubt, and say nothing of others
        return (ways[one.isdigit()],) * 2
    return ways


def _day(year: str, month: str, day: str) -> float:
    with suppress(ValueError):
        number = int(month) if month.isdigit() else _MONTHS.index(month[:3].lower()) + 1
        return date(int(year) if len(year) == 4 else 0, number, int(day)).toordinal() - _EPOCH
    return np.nan
