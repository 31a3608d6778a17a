"""The names and values by which a row or a turn says whether its response is to be learnt."""

from typing import Any

from tasks.data.labels import name_key

LEARNT_IF = {
    **dict.fromkeys(("label", "kto_tag", "train", "training", "trainable"), True),
    **dict.fromkeys(("weight", "loss", "loss_mask", "loss_weight"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_TRUTH = {
    **dict.fromkeys(("true", "yes", "1", "good", "chosen", "desirable"), True),
    **dict.fromkeys(("false", "no", "0", "-1", "bad", "rejected", "undesirable"), False),
}


def says_to_learn(mark: str, value: Any) -> bool | None:
    """None for a value that says neither yes nor no, such as a patient's weight."""
    truth = _TRUTH.get(name_key(str(value)))
    return None if truth is None else truth == LEARNT_IF[mark]
