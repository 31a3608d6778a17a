"""Turns a row into tokens: the prompt as the model expects it, then the response."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from fedloom.errors import InputError
from fedloom.recipe import PromptTemplate
from tasks.base import Row
from tasks.causal.loss import Prompted
from tasks.data.languages import normalise_language
from tasks.data.rows.conversations import Turn, earlier_turns, is_learnt
from tasks.data.rows.tool_use import TOOL_USE, tool_use_in
from tasks.instruction.chat_format import ChatFormat
from tasks.instruction.responses import Span, after_cut, find_responses, in_tokens, with_reasoning
from tasks.instruction.templates import BUILT_IN_TEMPLATES
from tasks.instruction.tool_turns import NO_TOOLS, ToolTurns, with_texts

_SLOTS = re.compile(r"\{(instruction|input)\}")
# Noncharacters, which Unicode reserves for a program's internal use.
_OPEN, _CLOSE = "\ufdd0", "\ufdd1"
_QUOTED = re.compile(f"{_OPEN}(\\d+){_CLOSE}")
_STAND_IN = re.compile(f"{_OPEN}turn(\\d+){_CLOSE}")


class Prompter:
    """Uses the tokenizer's chat template if it has one, else a template in the row's language."""

    def __init__(
        self, tokenizer: Any, templates: dict[str, PromptTemplate], max_tokens: int
    ) -> None:
        self._tokenizer = tokenizer
        self._max_tokens = max_tokens
        own = {normalise_language(language): text for language, text in templates.items()}
        self._templates = BUILT_IN_TEMPLATES | own
        added = tokenizer.added_tokens_decoder
        self._special_ids = {number for number, token in added.items() if token.special}
        spellings = [_OPEN, *(added[number].content for number in self._special_ids)]
        self._reserved = sorted(spellings, key=len, reverse=True)
        self._reserved_text = re.compile("|".join(map(re.escape, self._reserved)))
        # A base model often expects a start token, which a chat template writes out itself.
        start = [] if tokenizer.chat_template else tokenizer.encode("a")[:1]
        self._opening = start if start == [tokenizer.bos_token_id] else []
        self._chat = ChatFormat(tokenizer) if tokenizer.chat_template else None
        self._reasoning = self._chat.reasoning if self._chat else None
        self._ending: str = self._chat.end_of_turn if self._chat else tokenizer.eos_token or ""
        controls = {*spellings, tokenizer.eos_token, self._ending.strip()} - {_OPEN, None, ""}
        endings = (rf"\s*{re.escape(one)}" for one in sorted(controls, key=len, reverse=True))
        self._end_of_turn = re.compile("|".join(endings))

    def prompt(self, row: Row) -> list[int]:
        """The tokens from which an answer is generated, with no reasoning before it."""
        if tool_turns := self._tool_turns(row):
            tokens = self._tokens(tool_turns.prompt())
        else:
            tokens = self._tokens(self._prompt_text(row, self._earlier(row)))
        first, past = _middle(len(tokens), self._max_tokens)
        return tokens[:first] + tokens[past:]

    def encode(self, row: Row) -> Prompted:
        if tool_turns := self._tool_turns(row):
            return self._with_tools(row, tool_turns)
        if not self._reasoning:
            return self._example(row, row["output"])
        spelled_out, answer = self._reasoning.split(row["output"])
        if not (thought := (row.get("reasoning") or spelled_out).strip()):
            return self._example(row, answer)
        whole = self._example(row, answer, thought)
        # Cut at its end, the response would be all reasoning, and teach no answer.
        return replace(self._example(row, answer), truncated=True) if whole.truncated else whole

    def stop_tokens(self) -> set[int]:
        """What a trained response ends with, which may not be the model's declared end token."""
        ending = self._tokens(self._ending)[len(self._opening) :]
        return {*ending[-1:], self._tokenizer.eos_token_id} - {None}

    def closed_reasoning(self, written: Sequence[int]) -> list[int]:
        """What a model wrote, up to where its answer begins, even if it never got that far."""
        assert self._reasoning is not None
        closing = self._reasoning.closing
        thought = self._tokenizer.decode(written).partition(closing.strip())[0]
        return self._tokens(thought.rstrip() + closing)

    def answer_in(self, written: Sequence[int]) -> str:
        """Without control tokens, and without any reasoning that the model wrote unasked."""
        text: str = self._tokenizer.decode(written)
        if self._reasoning:
            text = text.rpartition(self._reasoning.closing.strip())[2]
        # An ending of several tokens has all but its last one here.
        begun = self._tokenizer.decode(self._tokens(self._ending)[len(self._opening) : -1])
        text = text.removesuffix(begun)
        for token in self._special_ids.intersection(written):
            text = text.replace(self._tokenizer.decode([token]), "")
        return text.strip()

    def template_for(self, language: str | None) -> PromptTemplate | None:
        """None if the chat template applies. Rows without a language get the English one."""
        if self._tokenizer.chat_template:
            return None
        language = language or "en"
        for candidate in (language, language.split("-")[0]):
            if candidate in self._templates:
                return self._templates[candidate]
        raise InputError(
            f"The model has no chat template, and there is no prompt template for the language "
            f"{language!r}. Add [task.templates.{language}] with without_input and with_input."
        )

    def _example(self, row: Row, answer: str, thought: str = "") -> Prompted:
        prompt_text = self._prompt_text(row, self._earlier(row), bool(thought))
        response_text = self._response_text(row, prompt_text, answer, thought) + self._ending
        example, cut = self._fitted(row, prompt_text, response_text)
        learnt = self._earlier_responses(row, prompt_text, cut, bool(thought))
        return replace(example, reference=answer, earlier_responses=learnt, reasons=bool(thought))

    def _tool_turns(self, row: Row) -> ToolTurns | None:
        if not row.get(TOOL_USE):
            return None
        messages, tools = (with_texts(part, self._quote) for part in tool_use_in(row))
        if self._chat and self._chat.writes_tools:
            return ToolTurns(self._chat, messages, tools)
        if any(one["role"] == "tool" or "tool_calls" in one for one in messages):
            raise InputError(NO_TOOLS)
        return None

    def _with_tools(self, row: Row, turns: ToolTurns) -> Prompted:
        prompt = turns.prompt()
        example, cut = self._fitted(row, prompt, turns.response())
        spans = turns.earlier_responses(prompt)
        ends = self._token_ends(prompt, spans)
        learnt = after_cut({n: in_tokens(span, ends) for n, span in enumerate(spans)}, cut)
        return replace(example, earlier_responses=tuple(learnt.values()))

    def _fitted(self, row: Row, prompt_text: str, response_text: str) -> tuple[Prompted, Span]:
        """Within the tokens that a row may have, and what was cut from its prompt for that."""
        prompt, full = self._tokens(prompt_text), self._tokens(prompt_text + response_text)
        if full[: len(prompt)] == prompt:
            response = full[len(prompt) :]
        else:  # a token spans the boundary, which generation could never produce
            response = self._tokens(response_text)[len(self._opening) :]

        truncated = len(prompt) + len(response) > self._max_tokens
        # Each half may use what the other leaves, so a long prompt never crowds out the labels.
        response = response[: max(self._max_tokens - len(prompt), self._max_tokens // 2)]
        first, past = _middle(len(prompt), self._max_tokens - len(response))
        prompt = prompt[:first] + prompt[past:]
        tokens = np.array(prompt + response, dtype=np.int32)
        language = row.get("lang") or None
        return Prompted(tokens, len(prompt), truncated, language, row["output"]), (first, past)

    def _earlier(self, row: Row) -> list[Turn]:
        return [
            {"role": turn["role"], "content": self._quote(turn["content"])}
            | ({"reasoning": self._quote(turn["reasoning"])} if turn.get("reasoning") else {})
            for turn in earlier_turns(row)
        ]

    def _earlier_responses(
        self, row: Row, prompt: str, cut: Span, reasons: bool
    ) -> tuple[Span, ...]:
        earlier = self._earlier(row)
        contents = {n: t["content"] for n, t in enumerate(earlier) if t["role"] == "assistant"}
        if not contents:
            return ()
        numbered = [
            turn | {"content": f"{_OPEN}turn{n}{_CLOSE}"} if n in contents else turn
            for n, turn in enumerate(earlier)
        ]
        outline = _STAND_IN.split(self._prompt_text(row, numbered, reasons))
        found = find_responses(prompt, outline, contents, self._end_of_turn)
        if self._reasoning:
            closing = self._reasoning.closing
            found = {
                n: with_reasoning(span, prompt, earlier[n].get("reasoning", ""), closing)
                for n, span in found.items()
            }
        ends, turns = self._token_ends(prompt, found.values()), earlier_turns(row)
        spans = after_cut({n: in_tokens(span, ends) for n, span in found.items()}, cut)
        return tuple(span for n, span in spans.items() if is_learnt(turns[n]))

    def _prompt_text(self, row: Row, earlier: list[Turn], reasons: bool = False) -> str:
        if self._chat:
            return self._chat.render(self._turns(row, earlier), asks=True, reasons=reasons)
        template = self.template_for(row.get("lang"))
        assert template is not None
        history = "".join(_written_out(turn, template, self._ending) for turn in earlier)
        return history + _filled(template, *self._request(row))

    def _response_text(self, row: Row, prompt: str, answer: str, thought: str) -> str:
        """As the template writes it, which may be trimmed, and without the end of its turn."""
        answer, chat = self._quote(answer), self._chat
        if chat is None:
            return answer
        if thought and (marks := chat.reasoning):
            return marks.opening + self._quote(thought) + marks.closing + answer.strip()
        turns = self._turns(row, self._earlier(row))
        whole = chat.render([*turns, {"role": "assistant", "content": answer}])
        written = whole[len(prompt) :]
        if whole.startswith(prompt) and written and written.endswith(chat.after_answer):
            return written.removesuffix(chat.after_answer)
        return chat.gap + answer

    def _request(self, row: Row) -> tuple[str, str]:
        return self._quote(row.get("instruction") or ""), self._quote(row.get("input") or "")

    def _turns(self, row: Row, earlier: list[Turn]) -> list[Turn]:
        instruction, context = self._request(row)
        ask = {"role": "user", "content": f"{instruction}\n\n{context}" if context else instruction}
        turns = [*earlier, ask]
        if turns[0]["role"] == "system" and self._chat and not self._chat.has_system_role:
            system, first, *rest = turns
            turns = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        return turns

    def _quote(self, text: str) -> str:
        """Marks control tokens that a row spells out, so that they are read as plain text."""
        number = self._reserved.index
        return self._reserved_text.sub(lambda hit: f"{_OPEN}{number(hit[0])}{_CLOSE}", text)

    def _tokens(self, text: str) -> list[int]:
        tokens = list(self._opening)
        for position, piece in enumerate(_QUOTED.split(text)):
            quoted = position % 2 == 1
            tokens += self._tokenizer.encode(
                self._reserved[int(piece)] if quoted else piece,
                add_special_tokens=False,
                split_special_tokens=quoted,
                verbose=False,
            )
        return tokens

    def _token_ends(self, text: str, spans: Iterable[Span]) -> list[int]:
        """Where in `text` each of its tokens ends."""
        if not self._tokenizer.is_fast:  # it knows no offsets, and the spans' edges are enough
            ends: list[int] = []
            for edge in chain(*spans):
                ends += [edge] * (len(self._tokens(text[:edge])) - len(ends))
            return ends
        ends, start = [0] * len(self._opening), 0
        for position, piece in enumerate(_QUOTED.split(text)):
            if position % 2:
                mark = f"{_OPEN}{piece}{_CLOSE}"
                start += len(mark)
                ends += [start] * (len(self._tokens(mark)) - len(self._opening))
            else:
                found = self._tokenizer(
                    piece, add_special_tokens=False, return_offsets_mapping=True, verbose=False
                )
                ends += [start + end for _, end in found["offset_mapping"]]
                start += len(piece)
        return ends


def _filled(template: PromptTemplate, instruction: str, context: str = "") -> str:
    values = {"instruction": instruction, "input": context}
    text = template.with_input if context else template.without_input
    return _SLOTS.sub(lambda slot: values[slot[1]], text)


def _written_out(turn: Turn, template: PromptTemplate, end: str) -> str:
    """An earlier turn, for a model without a chat template."""
    if turn["role"] == "user":
        return _filled(template, turn["content"])
    return turn["content"] + (end if turn["role"] == "assistant" else "") + "\n\n"


def _middle(length: int, limit: int) -> Span:
    """What to cut from a prompt: the instruction opens it, and the cue to answer closes it."""
    head = limit // 2
    return head, head + max(length - limit, 0)
