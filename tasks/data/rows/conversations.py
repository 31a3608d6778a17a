"""Reads a conversation as one row: its last exchange, and the turns that came before.

One row and not one for each response, so that a record is still one privacy unit.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tasks.data.limits import MAX_TURNS
from tasks.data.rows.cells import as_text, is_filled
from tasks.data.rows.marks import says_to_learn
from tasks.data.rows.problems import AmbiguityError, BlankError, how_to_ignore, how_to_name
from tasks.data.rows.schema import Schema, column_key
from tasks.data.rows.turns import REASONING as REASONING
from tasks.data.rows.turns import Turn as Turn
from tasks.data.rows.turns import as_turn, as_turns, parsed

EARLIER_TURNS = "earlier_turns"  # JSON text; only files with such turns have the column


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
    for header, cell in schema.marks(record).items():
        key, value = column_key(header).replace(" ", "_"), str(cell).strip().lower()
        # Beside other shapes than that of preference data, a label of 0 or "no" is a class.
        is_class = key == "label" and "completion" not in map(column_key, record)
        is_measured = key == "loss" and not value.isalpha()
        if says_to_learn(key, cell) is False and (
            value == "false" or not (is_class or is_measured)
        ):
            raise ValueError(
                f"{header!r} is {value}, which marks a response as not to be learnt. If the column "
                f"means something else, {how_to_ignore(key)}."
            )


def with_conversation(
    cells: dict[str, Any], schema: Schema, passed_over: list[str]
) -> dict[str, Any]:
    """Fills in `instruction`, `output` and the earlier turns, from whichever shape a row has."""
    ask, answer, messages = cells.get("instruction"), cells.get("output"), cells.get("messages")
    if isinstance(ask, list) and ask and isinstance(ask[0], dict):  # a prompt made of messages
        reply = [as_turn("assistant", answer)] if answer and isinstance(answer, str) else answer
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
        return cells | _packed(_plain_system(cells, schema) + _history(cells.get("history")))

    turns = _with_beginning(turns, cells)
    if schema.learns_responses:
        turns = _through_last_response(turns, passed_over)
    response = turns.pop() if turns and turns[-1]["role"] == "assistant" else {}
    if not turns and not response:
        raise BlankError("the conversation is empty.")
    if not turns or turns[-1]["role"] != "user":
        raise ValueError("a conversation must end with a user's turn and the response to it.")
    *earlier, last = turns
    exchange = {"instruction": last["content"], "output": response.get("content")}
    if REASONING in response and schema.learns_responses:
        exchange[REASONING] = response[REASONING]
    return cells | exchange | _packed(earlier)


def _with_text_beside(turns: list[Turn], ask: Any, answer: Any) -> list[Turn]:
    """Some files keep the last response apart, and others copy a turn into a column."""
    if is_filled(answer) and turns and turns[-1]["role"] == "user":
        turns = [*turns, as_turn("assistant", answer)]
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


def _through_last_response(turns: list[Turn], passed_over: list[str]) -> list[Turn]:
    """Logs of real chats often end with a question that got no answer."""
    ends = [n for n, t in enumerate(turns, 1) if t["role"] == "assistant" and "weight" not in t]
    if not ends:
        is_marked = any("weight" in turn for turn in turns)
        marks = ": each is marked as not for training" if is_marked else ""
        raise ValueError(f"the conversation has no response to learn{marks}.")
    if ends[-1] < len(turns):
        passed_over.append("the last turns have no response to learn, and so teach nothing")
    return turns[: ends[-1]]


def _packed(turns: list[Turn]) -> dict[str, str]:
    if len(turns) > MAX_TURNS:
        raise ValueError(f"the conversation has more than {MAX_TURNS:,} turns.")
    kept = [turn for turn in turns if turn["content"].strip() or turn["role"] != "system"]
    return {EARLIER_TURNS: json.dumps(kept, ensure_ascii=False)} if kept else {}


def _system(cells: dict[str, Any]) -> list[Turn]:
    return [as_turn("system", cells["system"])] if is_filled(cells.get("system")) else []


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
        pairs = parsed(pairs) if is_list else pairs.strip()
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
        turn for ask, reply in pairs for turn in (as_turn("user", ask), as_turn("assistant", reply))
    ]
