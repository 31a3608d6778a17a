"""A conversation with tool calls as the model's template writes it, and what is learnt of it."""

from collections.abc import Callable, Sequence
from typing import Any

from fedloom.errors import InputError
from tasks.data.rows.tool_use import Message
from tasks.instruction.chat_format import ChatFormat
from tasks.instruction.responses import Span

NO_TOOLS = "A row calls a tool, and the model's chat template does not write tool calls or results."


class ToolTurns:
    def __init__(self, chat: ChatFormat, messages: Sequence[Message], tools: list[Any]) -> None:
        self._chat, self._tools, self._messages = chat, tools or None, messages

    def prompt(self) -> str:
        """All but a last response, and the cue to respond."""
        has_response = self._messages[-1]["role"] == "assistant"
        return self._render(len(self._messages) - has_response, asks=True)

    def response(self, turn: int | None = None) -> str:
        """By default the last, with the tokens that end it."""
        turn = len(self._messages) - 1 if turn is None else turn
        # Some templates move the system prompt to a last request, and so rewrite what came before.
        for first in (0, int(self._messages[0]["role"] == "system")):
            before, whole = self._render(turn, True, first), self._render(turn + 1, False, first)
            if whole.startswith(before):
                break
        else:
            raise InputError(
                "The model's chat template does not continue its own prompt with a tool call or "
                "with the answer after one, so there is no telling what is to be learnt."
            )
        written, chat = whole[len(before) :], self._chat
        if chat.after_answer and written.endswith(chat.after_answer):
            return written.removesuffix(chat.after_answer) + chat.end_of_turn
        return written.rstrip()  # a call may have an ending of its own

    def earlier_responses(self, prompt: str) -> list[Span]:
        """Where they are in the `prompt` to the last one."""
        spans: list[Span] = []
        for turn, message in enumerate(self._messages[:-1]):
            if message["role"] == "assistant" and "weight" not in message:
                text = self.response(turn)
                past = max(_shared(self._render(turn), prompt), spans[-1][1] if spans else 0)
                start = prompt.find(text, past)
                if start < 0:
                    raise InputError(
                        "The model's chat template writes an earlier turn otherwise than a last "
                        "one. Give each response a row of its own, and weight 0 to the others."
                    )
                spans.append((start, start + len(text)))
        return spans

    def _render(self, turns: int, asks: bool = False, first: int = 0) -> str:
        return self._chat.render(self._messages[first:turns], asks, tools=self._tools)


def _shared(one: str, other: str) -> int:
    """The length of their common opening."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (a, b) in pairs if a != b), min(len(one), len(other)))


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): with_texts(part, change) for key, part in value.items()}
    if isinstance(value, list):
        return [with_texts(part, change) for part in value]
    return change(value) if isinstance(value, str) else value
