"""Reads a conversation as one row: its last exchange, and the turns that came before.

One row and not one for each response, so that a record is still one privacy unit.
"""

import json
from collections.abc import Mapping
from typing import Any

from tasks.data.cells import as_text
from tasks.data.limits import MAX_TURNS

EARLIER_TURNS = "earlier_turns"  # JSON text; only files with such turns have the column

Turn = dict[str, str]  # role and content, as a chat template takes them

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


def earlier_turns(row: Mapping[str, Any]) -> list[Turn]:
    turns: list[Turn] = json.loads(row.get(EARLIER_TURNS) or "[]")
    return turns


def with_conversation(cells: dict[str, Any], needs_response: bool) -> dict[str, Any]:
    """Fills in `instruction`, `output` and the earlier turns, from whichever shape a row has."""
    ask, answer = cells.get("instruction"), cells.get("output")
    if isinstance(ask, list) and ask and isinstance(ask[0], dict):  # a prompt made of messages
        reply = [_turn("assistant", answer)] if answer and isinstance(answer, str) else answer
        turns = _turns(ask) + _turns(reply or [])
    elif cells.get("messages") and not (ask and (answer or not needs_response)):
        turns = _turns(cells["messages"])
    else:
        return cells | _packed(_system(cells) + _history(cells.get("history")))

    output = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    if not turns or turns[-1]["role"] != "user" or (needs_response and output is None):
        raise ValueError("a conversation must end with a user's turn and the response to it.")
    *earlier, last = turns
    if not earlier or earlier[0]["role"] != "system":
        earlier = _system(cells) + earlier
    return cells | {"instruction": last["content"], "output": output} | _packed(earlier)


def _packed(turns: list[Turn]) -> dict[str, str]:
    if len(turns) > MAX_TURNS:
        raise ValueError(f"the conversation has more than {MAX_TURNS:,} turns.")
    kept = [turn for turn in turns if turn["content"].strip() or turn["role"] != "system"]
    return {EARLIER_TURNS: json.dumps(kept, ensure_ascii=False)} if kept else {}


def _system(cells: dict[str, Any]) -> list[Turn]:
    return [_turn("system", cells["system"])] if cells.get("system") else []


def _history(pairs: Any) -> list[Turn]:
    """Alpaca files keep earlier exchanges as pairs. Any other history is a patient's, say."""
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        return []
    return [
        turn for ask, answer in pairs for turn in (_turn("user", ask), _turn("assistant", answer))
    ]


def _turns(messages: Any) -> list[Turn]:
    if isinstance(messages, str):  # a cell of a table
        try:
            messages = json.loads(messages, parse_int=str, parse_float=str)
        except (ValueError, RecursionError):
            raise ValueError("the conversation is not valid JSON.") from None
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise ValueError("a conversation must be a list of turns, each with a role and content.")
    turns = []
    for number, message in enumerate(messages, start=1):
        named = {key.strip().lower(): value for key, value in message.items() if value is not None}
        role = str(named.get("role", named.get("from", ""))).strip().lower()
        if role not in _ROLES:
            raise ValueError(
                f"turn {number} has the role {role[:40]!r}, not system, user or assistant."
            )
        if named.get("tool_calls") or named.get("function_call"):
            raise ValueError(f"turn {number} calls a tool, and only text can be trained on.")
        if "content" not in named and "value" not in named:
            raise ValueError(f"turn {number} has no content.")
        turns.append(_turn(_ROLES[role], named.get("content", named.get("value"))))
    return turns


def _turn(role: str, content: Any) -> Turn:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError("a turn has a part that is not text.")
        content = "\n".join(as_text(part.get("text"), "content") for part in content)
    return {"role": role, "content": as_text(content, "content")}
