"""Reads the turns of a conversation, under the names that the common tools give their parts."""

import json
from typing import Any

from tasks.data.rows.cells import as_text, is_filled
from tasks.data.rows.marks import LEARNT_IF, says_to_learn

REASONING = "reasoning"  # a key of a turn, and the column for that of a row's last response

# Role, content and perhaps reasoning. "weight" marks a response that is not to be learnt.
Turn = dict[str, str]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PARTLY_LEARNT = ("train_detail", "training_detail")


def as_turn(role: str, content: Any, reasoning: Any = None) -> Turn:
    if isinstance(content, list):
        content, within = _joined(content)
        reasoning = reasoning or within
    turn = {"role": role, "content": as_text(content, "content")}
    if not (thought := as_text(reasoning, REASONING)).strip():
        return turn
    if role != "assistant":
        raise ValueError(f"a {role}'s turn has reasoning, which only a response can have.")
    return turn | {REASONING: thought}


def as_turns(messages: Any) -> list[Turn]:
    if isinstance(messages, str):  # a cell of a table
        messages = parsed(messages)
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise ValueError("a conversation must be a list of turns, each with a role and content.")
    return [_named_turn(number, message) for number, message in enumerate(messages, start=1)]


def parsed(cell: str) -> Any:
    try:
        return json.loads(cell, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        fix = " Write it with json.dumps, not as Python prints it." if "'" in cell[:3] else ""
        raise ValueError(f"the conversation is not valid JSON.{fix}") from None


def _named_turn(number: int, message: dict[str, Any]) -> Turn:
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
    thoughts = [named[key] for key in _REASONING_KEYS if is_filled(named.get(key))]
    if any(thought != thoughts[0] for thought in thoughts):
        raise ValueError(f"turn {number} has two kinds of reasoning that differ.")
    turn = as_turn(_ROLES[role], named.get("content", named.get("value")), *thoughts[:1])
    is_context = turn["role"] == "assistant" and not _is_to_be_learnt(number, named)
    return turn | {"weight": "0"} if is_context else turn


def _is_to_be_learnt(number: int, named: dict[str, Any]) -> bool:
    keys = [key for key in (*LEARNT_IF, *_PARTLY_LEARNT) if is_filled(named.get(key))]
    said = {key: says_to_learn(key, named[key]) if key in LEARNT_IF else None for key in keys}
    for key, verdict in said.items():
        if verdict is None and key != "label":  # which may as well be the turn's topic
            raise ValueError(
                f"turn {number} has a {key!r} that says neither yes nor no. A response is learnt "
                "in full or not at all."
            )
    return False not in said.values()


def _joined(parts: list[Any]) -> tuple[str, str]:
    """The text and the reasoning of a turn that comes in parts."""
    texts: list[str] = []
    thoughts: list[str] = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind not in ("text", "thinking", "reasoning"):
            raise ValueError("a turn has a part that is not text.")
        held = (part[key] for key in (kind, "text", "content", "value") if part.get(key))
        (texts if kind == "text" else thoughts).append(as_text(next(held, ""), "content"))
    return "\n".join(texts), "\n".join(thoughts)
