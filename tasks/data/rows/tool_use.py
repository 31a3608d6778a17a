"""Reads a conversation in which the assistant calls tools, in the form that chat templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from typing import Any

from tasks.data.rows import conversations
from tasks.data.rows.cells import Number, as_text, is_filled
from tasks.data.rows.schema import Schema

TOOL_USE = "tool_use"  # JSON text with `tools` and `messages`; only such rows have it

Message = dict[str, Any]

_RESULT_ROLES = ("tool", "function", "observation", "ipython", "function_response")
_CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's, whose text is the call as JSON
_CALL_KEYS = ("tool_calls", "function_call")


def tool_use_in(row: Mapping[str, Any]) -> tuple[list[Message], list[Any]]:
    stored = json.loads(row[TOOL_USE])
    return stored["messages"], stored["tools"]


def with_tool_use(cells: dict[str, Any], schema: Schema) -> dict[str, Any] | None:
    """None for a row that neither offers nor calls a tool."""
    given = cells.get("messages")
    if not is_filled(given):
        return None
    listed = [_lowered(one) for one in conversations.as_messages(given)]
    tools = _parsed(cells["tools"], "tools") if is_filled(cells.get("tools")) else []
    if not (tools or any(map(_uses_a_tool, listed))):
        return None
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError("'tools' must be a list, with a JSON schema for each tool.")
    messages = [_message(number, one) for number, one in enumerate(listed, start=1)]
    _number_calls(messages)
    if is_filled(cells.get("system")) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": as_text(cells["system"], "system")})
    end = conversations.last_response(messages) if schema.learns_responses else len(messages)
    lost, messages = messages[end:], messages[:end]
    response = messages[-1] if messages[-1]["role"] == "assistant" else {}
    if not (asks := [n for n, one in enumerate(messages) if one["role"] == "user"]):
        raise ValueError("the conversation has no turn of a user.")
    if response and not schema.learns_responses:
        messages.pop()
    wrapped = [
        tool if "function" in tool else {"type": "function", "function": tool} for tool in tools
    ]
    earlier = [{"role": one["role"], "content": _as_read(one)} for one in messages[: asks[-1]]]
    return (
        cells
        | conversations.packed_turns(earlier)
        | {
            "instruction": messages[asks[-1]]["content"],
            "output": response and _as_read(response),
            conversations.LOST_TURNS: "yes" if lost else "",
            TOOL_USE: json.dumps({"tools": wrapped, "messages": messages}, ensure_ascii=False),
        }
    )


def _lowered(message: Message) -> Message:
    return {key.strip().lower(): value for key, value in message.items() if value is not None}


def _role(message: Message) -> str:
    return str(message.get("role", message.get("from", ""))).strip().lower()


def _uses_a_tool(message: Message) -> bool:
    has_calls = any(is_filled(message.get(key)) for key in _CALL_KEYS)
    return has_calls or _role(message) in (*_RESULT_ROLES, *_CALL_ROLES)


def _message(number: int, given: Message) -> Message:
    role, content = _role(given), given.get("content", given.get("value", ""))
    if role in _RESULT_ROLES:
        text = (
            json.dumps(_plain(content), ensure_ascii=False)
            if isinstance(content, dict | list)
            else content
        )
        names = {key: str(given[key]) for key in ("name", "tool_call_id") if given.get(key)}
        return {"role": "tool", "content": as_text(text, "content"), **names}
    calls = next((given[key] for key in _CALL_KEYS if is_filled(given.get(key))), None)
    if role in _CALL_ROLES:
        role, content, calls = "assistant", "", content
    rest = {key: value for key, value in given.items() if key not in _CALL_KEYS}
    turn = conversations.named_turn(number, rest | {"role": role, "content": content})
    turn.pop(conversations.REASONING, None)
    if calls is None:
        return turn
    if turn["role"] != "assistant":
        raise ValueError(f"turn {number} calls a tool, which only the assistant can.")
    calls = _parsed(calls, "tool_calls")
    return turn | {"tool_calls": [*map(_call, calls if isinstance(calls, list) else [calls])]}


def _call(given: Any) -> Message:
    called = given.get("function", given) if isinstance(given, dict) else None
    if not (isinstance(called, dict) and called.get("name")):
        raise ValueError("a tool call needs the tool's name.")
    arguments = _parsed(called.get("arguments") or called.get("parameters") or {}, "arguments")
    function = {"name": str(called["name"]), "arguments": arguments}
    named = {"id": str(given["id"])} if given.get("id") else {}
    return {**named, "type": "function", "function": function}


def _number_calls(messages: list[Message]) -> None:
    """Some templates demand ids of nine characters. A result without one answers the next call."""
    numbers, waiting = count(1), list[tuple[str | None, str]]()
    for message in messages:
        if "tool_calls" in message:
            waiting = []
        for call in message.get("tool_calls", ()):
            waiting.append((call.get("id"), f"call{next(numbers):05}"))
            call["id"] = waiting[-1][1]
        if message["role"] == "tool" and not waiting:
            raise ValueError("a tool's result answers no call.")
        if message["role"] == "tool":
            own = (
                n for n, (given, _) in enumerate(waiting) if given == message.get("tool_call_id")
            )
            message["tool_call_id"] = waiting.pop(next(own, 0))[1]


def _as_read(message: Message) -> str:
    """As text, by which rows are told apart and responses are scored."""
    calls = (call["function"] for call in message.get("tool_calls", ()))
    written = (json.dumps(call, ensure_ascii=False) for call in calls)
    return "\n".join(filter(None, [message["content"], *written]))


def _parsed(value: Any, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else _plain(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{name!r} is not valid JSON.") from None


def _plain(value: Any) -> Any:
    """With numbers as numbers, and without the empty keys by which Parquet evens rows out."""
    if isinstance(value, dict):
        return {key: _plain(part) for key, part in value.items() if part is not None}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, Number):
        with suppress(ValueError):
            return json.loads(value)
    return value if isinstance(value, str | int | float | None) else str(value)
