"""What the name of a file or folder says about the split of its rows."""

import re

_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "devel"), "validation"),
    **dict.fromkeys(("eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
# A word ends where the letters do, or at a capital as in notesTest.
_WORD = re.compile(
    rf"(?:(?<![^\W\d_])|(?<=[a-z])(?=[A-Z]))((?i:{'|'.join(_WORDS)}))(?i:[ _-]?(?:set|data))?"
    r"(?:(?![^\W\d_])|(?<=[a-z])(?=[A-Z]))"
)
_SHARD = re.compile(r"\d+-of-\d+(?:-[0-9a-f]+)?$|^part-\d{5}.*")
_PLURAL = re.compile(r"(?<![^\W\d_])(test|holdout|eval|evaluation|validation)s(?![^\W\d_])", re.I)
_JOINTS = " ._-"


def singular(name: str) -> str:
    return _PLURAL.sub(r"\1", name)


def splits_in(name: str) -> set[str]:
    words = map(str.lower, _WORD.findall(_singular_if_alone(name)))
    return {_WORDS[word] for word in words if word in _WORDS}


def is_bare_split(name: str) -> bool:
    return bool(splits_in(name)) and not without_split(name)


def is_shard(name: str) -> bool:
    return bool(_SHARD.search(name))


def without_split(name: str) -> str:
    """What is left to name a site: "north" of north_test, and nothing of test-00000-of-00002."""
    pieces = _WORD.split(_SHARD.sub("", _singular_if_alone(name)))[::2]
    return "_".join(filter(None, (piece.strip(_JOINTS) for piece in pieces)))


def _singular_if_alone(name: str) -> str:
    """Among other words, as in lab_tests_train, a plural tells what the rows are about."""
    return singular(name) if _PLURAL.fullmatch(name) else name
