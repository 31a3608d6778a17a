"""Numbers, names and users' text, as they appear in messages."""

import math
import sys
from collections.abc import Sequence

_NAMES_SHOWN = 5


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def number(value: float | None, form: str = ".3f") -> str:
    return "n/a" if value is None else format(value, form)


def significant(value: float, spread: float) -> str:
    """With the digits that two of the `spread` take."""
    digits = 1 - math.floor(math.log10(spread or abs(value) or 1))
    return f"{value:,.{max(digits, 0)}f}" if digits < 7 and abs(value) < 1e12 else f"{value:.3g}"


def round_step(rough: float) -> float:
    """The nearest of 1, 2, 5, 10 and so on."""
    power = math.floor(math.log10(rough))
    steps = (float(f"{digit}e{power}") for digit in (1, 2, 5, 10))
    return min(steps, key=lambda step: abs(math.log(step / rough)))


def listed(names: Sequence[str], most: int = _NAMES_SHOWN) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more} more" if more > 0 else "")


def printable(text: str) -> str:
    """Keeps a terminal from acting on control characters in users' text."""
    return "".join(c if c.isprintable() or c in "\n\t" else repr(c)[1:-1] for c in text)


def print_warning(text: str) -> None:
    """To standard error, for a command whose output may go into a pipe."""
    print(printable(f"Warning: {text}"), file=sys.stderr)
