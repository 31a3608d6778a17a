"""Errors meant for the user: each names its cause and carries the exit status."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedloomError(Exception):
    exit_status = 1


class JobError(FedloomError):
    """The input was sound, but the job could not finish."""


class InputError(FedloomError):
    """A recipe, file, model or argument is wrong; running again will not help."""

    exit_status = 2


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known word, or else all of them."""
    choices = list(known)
    if nearest := get_close_matches(word, choices, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def first_line(error: BaseException) -> str:
    """The gist of a library's error, which often runs to a page."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
