"""Reads a conversation as one row: its last exchange, and the turns that came before.

One row and not one for each response, so that a record is still one privacy unit.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from tasks.data.cells import as_text, is_filled
from tasks.data.limits import MAX_TURNS

EARLIER_TURNS = "earlier_turns"  # JSON text; only files with such turns have the column

Turn = dict[str, str]  # role and content; "weight" marks a response that is not to be learnt

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}


def earlier_turns(row: Mapping[str, Any]) -> list[Turn]:
    turns: list[Turn] = json.loads(row.get(EARLIER_TURNS) or "[]")
    return turns


def is_learnt(turn: Turn) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn and bool(turn["content"].strip())


def with_conversation(
    cells: dict[str, Any], needs_response: bool, passed_over: list[str]
) -> dict[str, Any]:
    """Fills in `instruction`, `output` and the earlier turns, from whichever shape a row has."""
    ask, answer, messages = cells.get("instruction"), cells.get("output"), cells.get("messages")
    if isinstance(ask, list) and ask and isinstance(ask[0], dict):  # a prompt made of messages
        reply = [_turn("assistant", answer)] if answer and isinstance(answer, str) else answer
        turns = _turns(ask) + _turns(reply or [])
    elif is_filled(messages) and not (is_filled(ask) and is_filled(answer)):
        turns = _with_text_beside(_turns(messages), ask, answer, passed_over)
    else:
        if is_filled(messages):
            passed_over.append("the conversation is not read, since an instruction is beside it")
        return cells | _packed(_system(cells) + _history(cells.get("history"), passed_over))

    if needs_response:
        turns = _through_last_response(turns, passed_over)
    output = turns.pop()["content"] if turns and turns[-1]["role"] == "assistant" else None
    if not turns or turns[-1]["role"] != "user" or (needs_response and output is None):
        raise ValueError("a conversation must end with a user's turn and the response to it.")
    *earlier, last = turns
    if not earlier or earlier[0]["role"] != "system":
        earlier = _system(cells) + earlier
    return cells | {"instruction": last["content"], "output": output} | _packed(earlier)


def _with_text_beside(
    turns: list[Turn], ask: Any, answer: Any, passed_over: list[str]
) -> list[Turn]:
    """Some files keep the last response apart, and others copy a turn into a column."""
    if is_filled(answer) and turns and turns[-1]["role"] == "user":
        return [*turns, _turn("assistant", answer)]
    for name, cell in (("instruction", ask), ("output", answer)):
        if is_filled(cell) and all(turn["content"] != cell for turn in turns):
            passed_over.append(f"the {name} is not read, since a conversation is beside it")
    return turns


def _through_last_response(turns: list[Turn], passed_over: list[str]) -> list[Turn]:
    """Logs of real chats often end with a question that got no answer."""
    ends = [n for n, t in enumerate(turns, 1) if t["role"] == "assistant" and "weight" not in t]
    if not ends:
        raise ValueError("the conversation has no response to learn.")
    if ends[-1] < len(turns):
        passed_over.append("the turns after the last response to learn are not read")
    return turns[: ends[-1]]


def _packed(turns: list[Turn]) -> dict[str, str]:
    if len(turns) > MAX_TURNS:
        raise ValueError(f"the conversation has more than {MAX_TURNS:,} turns.")
    kept = [turn for turn in turns if turn["content"].strip() or turn["role"] != "system"]
    return {EARLIER_TURNS: json.dumps(kept, ensure_ascii=False)} if kept else {}


def _system(cells: dict[str, Any]) -> list[Turn]:
    return [_turn("system", cells["system"])] if is_filled(cells.get("system")) else []


def _history(pairs: Any, passed_over: list[str]) -> list[Turn]:
    """Alpaca files keep earlier exchanges as pairs. Any other history is a patient's, say."""
    if isinstance(pairs, str) and pairs.startswith("["):
        with suppress(ValueError):
            pairs = _parsed(pairs)
    if not is_filled(pairs):
        return []
    if isinstance(pairs, list) and isinstance(pairs[0], dict) and {"role", "from"} & set(pairs[0]):
        return _turns(pairs)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        passed_over.append("the history is not read, since it is no list of turns")
        return []
    return [
        turn for ask, answer in pairs for turn in (_turn("user", ask), _turn("assistant", answer))
    ]


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        fix = " Write it with json.dumps, not as Python prints it." if cell[:3] == "[{'" else ""
        raise ValueError(f"the conversation is not valid JSON.{fix}") from None


def _turns(messages: Any) -> list[Turn]:
    if isinstance(messages, str):  # a cell of a table
        messages = _parsed(messages)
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
        turn = _turn(_ROLES[role], named.get("content", named.get("value")))
        is_example = turn["role"] == "assistant" and named.get("weight") in (0, "0", "0.0")
        turns.append(turn | {"weight": "0"} if is_example else turn)
    return turns


def _turn(role: str, content: Any) -> Turn:
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("type") == "text" for part in content):
            raise ValueError("a turn has a part that is not text.")
        content = "\n".join(as_text(part.get("text"), "content") for part in content)
    return {"role": role, "content": as_text(content, "content")}
