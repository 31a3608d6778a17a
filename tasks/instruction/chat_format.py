"""What a model's chat template writes round a response, found by rendering made-up turns.

Training, scoring and the exported tokenizer all use one amended template. It has a fixed date, and
its prompt ends where the answer begins, unless `enable_thinking` is set.
"""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from fedloom.errors import InputError, first_line
from tasks.data.rows.conversations import Turn

# Saved adapters were trained on prompts with this date, so it must never change.
DATE = datetime(2026, 1, 15, 12, tzinfo=UTC)

_DATE_FIELD = re.compile(r"%-?[aAbBdeFHIjmMpSTuwyYzZ]")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_OPEN_TAG = re.compile(r"<(\w+)>(\s*)\Z")

_ASK, _ANSWER, _THOUGHT, _NEXT = "7301", "7302", "7303", "7304"  # no filter changes digits
_ASKING = {"role": "user", "content": _ASK}
_ANSWERING = {"role": "assistant", "content": _ANSWER}


@dataclass(frozen=True)
class Reasoning:
    """A response that reasons is `opening`, the reasoning, `closing` and the answer."""

    opening: str
    closing: str

    def split(self, output: str) -> tuple[str, str]:
        """The reasoning and the answer, of an output that may spell out its reasoning in tags."""
        tag = re.fullmatch(r"</(\w+)>", self.closing.strip())
        if not tag or tag[0] not in output:
            return "", output
        thought, _, answer = output.rpartition(tag[0])
        return thought.strip().removeprefix(f"<{tag[1]}>").strip(), answer.strip()


class ChatFormat:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.template = _with_fixed_settings(tokenizer.get_chat_template())
        added = {token.content for token in tokenizer.added_tokens_decoder.values()}
        controls = sorted(filter(str.strip, added), key=len, reverse=True)
        self._control = re.compile("|".join(map(re.escape, controls)) or "(?!)")

        # A template for text and images may skip any content that is not a list of parts.
        self._takes_parts = False
        self._takes_parts = _ASK not in self._probe([_ASKING])
        if _ASK not in self.render([_ASKING], asks=True):
            raise InputError("The model's chat template leaves out the text of a user's turn.")
        system = {"role": "system", "content": _NEXT}
        # Some templates refuse a system turn, and some leave it out without a word.
        self.has_system_role = _NEXT in self._probe([system, _ASKING])

        before, _, self.after_answer = self._tail([_ANSWERING]).partition(_ANSWER)
        self.end_of_turn = self._find_end_of_turn()
        self.reasoning = self._find_reasoning(before)
        lead = self._lead_to_answer(before)
        cue = lead.rstrip(" ")
        self.gap = lead[len(cue) :]  # a space belongs to the answer's first token
        if cue:
            ends_prompt = f"{_literal(cue)} if add_generation_prompt and not enable_thinking"
            self.template = self.template.removesuffix("\n") + f"{{{{ {ends_prompt} else '' }}}}"

    def render(
        self,
        turns: Sequence[Turn],
        asks: bool = False,
        reasons: bool = False,
        tools: list[Any] | None = None,
    ) -> str:
        """If it `asks`, the text ends with the cue to respond."""
        try:
            return self._render(turns, asks, reasons, tools)
        except (TemplateError, TypeError) as error:
            roles = ", ".join(turn["role"] for turn in turns[:10])
            raise InputError(
                f"The model's chat template refuses a row whose turns begin {roles}: "
                f"{first_line(error)}"
            ) from None

    @cached_property
    def writes_tools(self) -> bool:
        """Their calls and results."""
        function = {"name": _ANSWER, "arguments": {"a": "b"}}
        call = {"id": "call12345", "type": "function", "function": function}
        calling: Any = {"role": "assistant", "content": "", "tool_calls": [call]}
        result = {"role": "tool", "content": _NEXT, "name": "f", "tool_call_id": call["id"]}
        written = self._probe([_ASKING, calling, result])  # type: ignore[list-item]
        return _ANSWER in written and _NEXT in written

    def _render(
        self, turns: Sequence[Turn], asks: bool, reasons: bool, tools: list[Any] | None = None
    ) -> str:
        text: str = self._tokenizer.apply_chat_template(
            [self._message(turn) for turn in turns],
            chat_template=self.template,
            tools=tools,
            tokenize=False,
            add_generation_prompt=asks,
            enable_thinking=reasons,
        )
        return text

    def _message(self, turn: Turn) -> dict[str, Any]:
        text = turn["content"]
        content = [{"type": "text", "text": text}] if self._takes_parts else text
        thought = dict.fromkeys(_REASONING_KEYS, turn["reasoning"]) if "reasoning" in turn else {}
        of_tools = {key: turn[key] for key in ("tool_calls", "tool_call_id", "name") if key in turn}
        return {"role": turn["role"], "content": content} | thought | of_tools

    def _probe(self, turns: Sequence[Turn], asks: bool = False, reasons: bool = False) -> str:
        """Empty if the template refuses the turns."""
        with suppress(TemplateError, TypeError):
            return self._render(turns, asks, reasons)
        return ""

    def _tail(self, turns: Sequence[Turn], asks: bool = False, reasons: bool = False) -> str:
        """What follows a first request, if `turns` come after it."""
        return self._probe([_ASKING, *turns], asks, reasons).rpartition(_ASK)[2]

    def _find_end_of_turn(self) -> str:
        """The control tokens that close an answer, without those that close a conversation."""
        going_on = self._tail([_ANSWERING, {"role": "user", "content": _NEXT}])
        between = going_on.partition(_ANSWER)[2].partition(_NEXT)[0]
        last = list(self._control.finditer(self.after_answer))
        if not last:  # a turn lasts until the next one opens
            opener = self._control.match(between.lstrip())
            return opener[0] if opener else self._tokenizer.eos_token or self.after_answer
        ends = [control.end() for control in last]
        shared = list(takewhile(lambda end: between.startswith(self.after_answer[:end]), ends))
        always_asks = self._tail([]) == self._tail([], asks=True)
        return self.after_answer[: shared[-1] if shared and not always_asks else ends[0]]

    def _find_reasoning(self, before_answer: str) -> Reasoning | None:
        cue = self._tail([], asks=True, reasons=True)
        whole = self._tail([_ANSWERING | {"reasoning": _THOUGHT}], reasons=True)
        if found := re.match(rf"(?s){re.escape(cue)}(.*){_THOUGHT}(\s*\S.*){_ANSWER}", whole):
            return Reasoning(found[1], found[2])
        if tag := _left_open(cue, before_answer):  # the template opens it, and never writes one
            return Reasoning("", f"{tag[2]}</{tag[1]}>{tag[2] * 2}")
        return None

    def _lead_to_answer(self, before_answer: str) -> str:
        """What must follow the template's own cue, such as empty reasoning or a channel's name."""
        cue = self._tail([], asks=True)
        if before_answer.startswith(cue):
            return before_answer[len(cue) :]
        return self.reasoning.closing if self.reasoning and _left_open(cue, before_answer) else ""


def _left_open(cue: str, before_answer: str) -> re.Match[str] | None:
    """A tag that ends the cue, and that a finished turn does not have."""
    tag = _OPEN_TAG.search(cue)
    return tag if tag and f"<{tag[1]}>" not in before_answer else None


def _with_fixed_settings(template: str) -> str:
    """In the template's own text, so that they hold wherever the tokenizer is used."""
    if "enable_thinking" in template:
        template = "{% set enable_thinking = enable_thinking | default(false) %}\n" + template
    if "strftime_now" in template:
        fields = sorted(set(_DATE_FIELD.findall(template)))
        filled = "".join(f' | replace("{one}", "{DATE.strftime(one)}")' for one in fields)
        clock = f"{{% macro strftime_now(format) %}}{{{{ format{filled} }}}}{{% endmacro %}}\n"
        template = clock + template
    return template


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
