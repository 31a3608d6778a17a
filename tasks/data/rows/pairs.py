"""Reads a prompt with a chosen and a rejected response, as text or as lists of messages."""

from typing import Any

from tasks.data.rows.cells import as_text, is_filled
from tasks.data.rows.conversations import Turn, as_turns, packed_turns, turns_beside
from tasks.data.rows.schema import Schema

# How a cell of a table begins that holds messages.
_OPENINGS = tuple(f"[{{{q}{key}{q}" for q in "\"'" for key in ("role", "content", "from"))


def with_pair(cells: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """The responses may be whole conversations, which then differ only in their last turn."""
    if not (is_filled(cells.get("chosen")) and is_filled(cells.get("rejected"))):
        return cells
    asked = _turns(cells.get("prompt"), "user", "prompt")
    (*opening, chosen), (*other, rejected) = (
        _turns(cells[name], "assistant", name) for name in ("chosen", "rejected")
    )
    if opening != other or {chosen["role"], rejected["role"]} != {"assistant"}:
        raise ValueError("'chosen' and 'rejected' must differ only in their last response.")
    if chosen["content"].strip() == rejected["content"].strip():
        raise ValueError("'chosen' and 'rejected' are the same, and so teach nothing.")
    said = [turn["content"].strip() for turn in opening]
    turns = opening if all(turn["content"].strip() in said for turn in asked) else asked + opening
    turns = [turn for turn in turns_beside(cells, schema) if turn not in turns] + turns
    if not (asked or opening):
        return cells
    *earlier, last = turns
    if last["role"] != "user":
        raise ValueError("a prompt must end with a user's turn.")
    texts = {"prompt": last, "chosen": chosen, "rejected": rejected}
    return cells | {name: turn["content"] for name, turn in texts.items()} | packed_turns(earlier)


def _turns(value: Any, role: str, name: str) -> list[Turn]:
    if not is_filled(value):
        return []
    is_json = isinstance(value, str) and "".join(value[:30].split()).startswith(_OPENINGS)
    if isinstance(value, list | dict) or is_json:
        return as_turns([value] if isinstance(value, dict) else value)
    return [{"role": role, "content": as_text(value, name)}]
