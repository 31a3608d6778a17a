"""Reads a conversation as one row: its last exchange, and the turns that came before.

One row and not one for each response, so that a record is still one privacy unit.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tasks.data.labels import name_key
from tasks.data.rows.cells import Number, as_text, is_filled
from tasks.data.rows.problems import AmbiguityError, BlankError, how_to_ignore, how_to_name
from tasks.data.rows.schema import LEARNT_IF, Schema, column_key

EARLIER_TURNS = "earlier_turns"  # JSON text; only files with such turns have the column
REASONING = "reasoning"  # a key of a turn, and the column for that of a row's last response
LOST_TURNS = "lost_turns"  # set in a row whose last turns have no response, and are left out
MAX_TURNS = 10_000

# Role, content and perhaps reasoning. "weight" marks a response that is not to be learnt.
Turn = dict[str, str]

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot"), "assistant"),
}
_TRUTH = {
    **dict.fromkeys(("true", "yes", "1", "good", "chosen", "desirable"), True),
    **dict.fromkeys(("false", "no", "0", "-1", "bad", "rejected", "undesirable"), False),
}
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PARTLY_LEARNT = ("train_detail", "training_detail")


def earlier_turns(row: Mapping[str, Any]) -> list[Turn]:
    turns: list[Turn] = json.loads(row.get(EARLIER_TURNS) or "[]")
    return turns


def is_learnt(turn: Turn) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn and bool(turn["content"].strip())


def beginnings(rows: Iterable[Mapping[str, Any]]) -> list[int]:
    """For each row, the number of the shortest row that it continues, or else its own.

    Some tools write one row for each response, with all that came before it.
    """
    wholes: dict[int, int] = {}
    stages = []  # for each row, a hash of all its text up to each earlier response
    for number, row in enumerate(rows):
        so_far, own = 0, []
        for turn in earlier_turns(row):
            so_far = hash((so_far, turn["content"]))
            own += [so_far] * is_learnt(turn)
        stages.append(own)
        wholes.setdefault(hash((hash((so_far, row["instruction"])), row["output"])), number)
    return [next((wholes[s] for s in own if s in wholes), n) for n, own in enumerate(stages)]


def require_good_response(record: dict[str, Any], schema: Schema) -> None:
    """An error and not a row less, since a `label` of false may as well be the right answer."""
    for header, cell in record.items():
        if column_key(header) not in schema.marks:
            continue
        key, value = column_key(header).replace(" ", "_"), str(cell).strip().lower()
        # Beside other shapes than that of preference data, a label of 0 or "no" is a class.
        is_class = key == "label" and "completion" not in map(column_key, record)
        is_measured = key == "loss" and not value.isalpha()
        is_mark = value == "false" or not (is_class or is_measured)
        if is_mark and _says_to_learn(key, cell) is False:
            raise ValueError(
                f"{header!r} is {value}, which marks a response as not to be learnt. If the column "
                f"means something else, {how_to_ignore(key)}."
            )


def with_conversation(cells: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Fills in `instruction`, `output` and the earlier turns, from whichever shape a row has."""
    ask, answer, messages = cells.get("instruction"), cells.get("output"), cells.get("messages")
    if isinstance(ask, list) and ask and isinstance(ask[0], dict):  # a prompt made of messages
        reply = [_as_turn("assistant", answer)] if answer and isinstance(answer, str) else answer
        turns = as_turns(ask) + as_turns(reply or [])
        if is_filled(messages) and as_turns(messages) != turns:
            raise _two_versions("instruction")
    elif is_filled(messages):
        turns = _with_text_beside(as_turns(messages), ask, answer)
        if is_filled(ask) and is_filled(answer) and _is_within(cells.get("input"), turns):
            cells = cells | {"input": None}
    elif "system" not in cells and "history" not in cells:
        return cells
    else:
        return cells | packed_turns(turns_beside(cells, schema))

    turns = _with_beginning(turns, cells)
    if schema.learns_responses:
        end = last_response(turns)
        turns, cells = turns[:end], cells | {LOST_TURNS: "yes" if turns[end:] else ""}
    response = turns.pop() if turns and turns[-1]["role"] == "assistant" else {}
    if not turns and not response:
        raise BlankError("the conversation is empty.")
    if not turns or turns[-1]["role"] != "user":
        raise ValueError("a conversation must end with a user's turn and the response to it.")
    *earlier, last = turns
    exchange = {"instruction": last["content"], "output": response.get("content")}
    if REASONING in response and schema.learns_responses:
        exchange[REASONING] = response[REASONING]
    return cells | exchange | packed_turns(earlier)


def _with_text_beside(turns: list[Turn], ask: Any, answer: Any) -> list[Turn]:
    """Some files keep the last response apart, and others copy a turn into a column."""
    if is_filled(answer) and turns and turns[-1]["role"] == "user":
        turns = [*turns, _as_turn("assistant", answer)]
    for name, cell in (("instruction", ask), ("output", answer)):
        if is_filled(cell) and not _is_within(cell, turns):
            raise _two_versions(name)
    return turns


def _is_within(cell: Any, turns: list[Turn]) -> bool:
    return isinstance(cell, str) and any(cell.strip() in turn["content"] for turn in turns)


def _two_versions(name: str) -> AmbiguityError:
    return AmbiguityError(
        f"the row has a conversation, and beside it another {name}. To read the conversation "
        f"alone, {how_to_ignore(name)}. To leave it unread, do the same for messages."
    )


def _with_beginning(turns: list[Turn], cells: dict[str, Any]) -> list[Turn]:
    """With the system prompt and the history that stand in columns of their own."""
    if any(turn not in turns for turn in _history(cells.get("history"))):
        raise _two_versions("history")
    system = _system(cells)
    if not turns or turns[0]["role"] != "system":
        return system + turns
    if system and not _is_within(system[0]["content"], turns[:1]):
        raise _two_versions("system")
    return turns


def last_response(turns: list[Turn]) -> int:
    """Its number. Logs of real chats often end with a question that got no answer."""
    ends = [n for n, t in enumerate(turns, 1) if t["role"] == "assistant" and "weight" not in t]
    if not ends:
        is_marked = any("weight" in turn for turn in turns)
        marks = ": each is marked as not for training" if is_marked else ""
        raise ValueError(f"the conversation has no response to learn{marks}.")
    return ends[-1]


def packed_turns(turns: list[Turn]) -> dict[str, str]:
    if len(turns) > MAX_TURNS:
        raise ValueError(f"the conversation has more than {MAX_TURNS:,} turns.")
    kept = [turn for turn in turns if turn["content"].strip() or turn["role"] != "system"]
    return {EARLIER_TURNS: json.dumps(kept, ensure_ascii=False)} if kept else {}


def _system(cells: dict[str, Any]) -> list[Turn]:
    return [_as_turn("system", cells["system"])] if is_filled(cells.get("system")) else []


def turns_beside(cells: dict[str, Any], schema: Schema) -> list[Turn]:
    """Those that a row of plain text has in the columns `system` and `history`."""
    return _plain_system(cells, schema) + _history(cells.get("history"))


def _plain_system(cells: dict[str, Any], schema: Schema) -> list[Turn]:
    """Beside plain rows, a column called "system" may as well name an organ system."""
    if "system" in schema.mapped:
        return _system(cells)
    if schema.has_other_system or not as_text(cells.get("system"), "system").strip():
        return []
    raise AmbiguityError(
        "cannot tell whether the column 'system' is a system prompt. If it is, name it in "
        f'{how_to_name("system")}. If not, set that key to "".'
    )


def _history(pairs: Any) -> list[Turn]:
    """Alpaca files keep earlier exchanges as pairs."""
    if isinstance(pairs, str) and is_filled(pairs):
        is_list = "".join(pairs[:20].split()).startswith(("[[", "[{", "[(", "[]"))
        pairs = _parsed(pairs) if is_list else pairs.strip()
    if not is_filled(pairs):
        return []
    if isinstance(pairs, list) and isinstance(pairs[0], dict) and {"role", "from"} & set(pairs[0]):
        return as_turns(pairs)
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise AmbiguityError(
            "the column 'history' is no list of earlier turns. If the model is to see it, name it "
            f'in {how_to_name("input")}. If not, set data.columns.history to "".'
        )
    return [
        turn
        for ask, reply in pairs
        for turn in (_as_turn("user", ask), _as_turn("assistant", reply))
    ]


def _as_turn(role: str, content: Any, reasoning: Any = None) -> Turn:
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
    return [named_turn(number, one) for number, one in enumerate(as_messages(messages), start=1)]


def as_messages(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str):  # a cell of a table
        messages = _parsed(messages)
    if not isinstance(messages, list) or not all(isinstance(one, dict) for one in messages):
        raise ValueError("a conversation must be a list of turns, each with a role and content.")
    return messages


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell, parse_int=Number, parse_float=Number)
    except (ValueError, RecursionError):
        fix = " Write it with json.dumps, not as Python prints it." if "'" in cell[:3] else ""
        raise ValueError(f"the conversation is not valid JSON.{fix}") from None


def named_turn(number: int, message: dict[str, Any]) -> Turn:
    named = {key.strip().lower(): value for key, value in message.items() if value is not None}
    role = str(named.get("role", named.get("from", ""))).strip().lower()
    if role not in _ROLES:
        raise ValueError(
            f"turn {number} has the role {role[:40]!r}, not system, user or assistant."
        )
    if named.get("tool_calls") or named.get("function_call"):
        raise ValueError(
            f"turn {number} calls a tool, which is read only in the column 'messages'."
        )
    if "content" not in named and "value" not in named:
        raise ValueError(f"turn {number} has no content.")
    thoughts = [named[key] for key in _REASONING_KEYS if is_filled(named.get(key))]
    if any(thought != thoughts[0] for thought in thoughts):
        raise ValueError(f"turn {number} has two kinds of reasoning that differ.")
    turn = _as_turn(_ROLES[role], named.get("content", named.get("value")), *thoughts[:1])
    is_context = turn["role"] == "assistant" and not _is_to_be_learnt(number, named)
    return turn | {"weight": "0"} if is_context else turn


def _is_to_be_learnt(number: int, named: dict[str, Any]) -> bool:
    keys = [key for key in (*LEARNT_IF, *_PARTLY_LEARNT) if is_filled(named.get(key))]
    said = {key: _says_to_learn(key, named[key]) for key in keys}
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


def _says_to_learn(mark: str, value: Any) -> bool | None:
    """None for a value that says neither yes nor no, such as a patient's weight."""
    truth = _TRUTH.get(name_key(str(value)))
    return None if truth is None or mark not in LEARNT_IF else truth == LEARNT_IF[mark]
