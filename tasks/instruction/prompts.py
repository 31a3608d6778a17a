"""Turns a row into tokens: the prompt as the model expects it, then the response."""

import re
from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from jinja2 import TemplateError

from fedloom.errors import InputError, first_line
from fedloom.recipe import PromptTemplate
from tasks.base import Row
from tasks.causal.loss import Prompted
from tasks.data.conversations import Turn, earlier_turns, is_learnt
from tasks.data.languages import normalise_language
from tasks.instruction.responses import Span, after_cut, find_responses, in_tokens
from tasks.instruction.templates import BUILT_IN_TEMPLATES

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
        controls = sorted({*spellings, tokenizer.eos_token} - {_OPEN, None}, key=len, reverse=True)
        endings = (rf"\s*{re.escape(control)}" for control in controls)
        self._end_of_turn = re.compile("|".join(endings))
        # A base model often expects a start token, which a chat template writes out itself.
        start = [] if tokenizer.chat_template else tokenizer.encode("a")[:1]
        self._opening = start if start == [tokenizer.bos_token_id] else []

    def prompt(self, row: Row) -> list[int]:
        """The tokens from which a response is generated."""
        tokens = self._tokens(self._render(row, self._earlier(row))[0])
        first, past = _middle(len(tokens), self._max_tokens)
        return tokens[:first] + tokens[past:]

    def encode(self, row: Row) -> Prompted:
        prompt_text, full_text = self._render(row, self._earlier(row))
        prompt, full = self._tokens(prompt_text), self._tokens(full_text)
        if full[: len(prompt)] == prompt:
            response = full[len(prompt) :]
        else:  # a token spans the boundary, which generation could never produce
            response = self._tokens(full_text[len(prompt_text) :])[len(self._opening) :]
        response = self._through_end_of_turn(response)

        truncated = len(prompt) + len(response) > self._max_tokens
        # Each half may use what the other leaves, so a long prompt never crowds out the labels.
        response = response[: max(self._max_tokens - len(prompt), self._max_tokens // 2)]
        first, past = _middle(len(prompt), self._max_tokens - len(response))
        prompt = prompt[:first] + prompt[past:]
        tokens = np.array(prompt + response, dtype=np.int32)
        learnt = self._earlier_responses(row, prompt_text, (first, past))
        language = row.get("lang") or None
        return Prompted(tokens, len(prompt), truncated, language, row["output"], learnt)

    def stop_tokens(self) -> set[int]:
        """What a trained response ends with, which may not be the model's declared end token."""
        sample = self.encode({"instruction": "a", "output": "b"})
        return {int(sample.tokens[-1]), self._tokenizer.eos_token_id} - {None}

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

    def _earlier(self, row: Row) -> list[Turn]:
        turns = earlier_turns(row)
        return [{"role": turn["role"], "content": self._quote(turn["content"])} for turn in turns]

    def _earlier_responses(self, row: Row, prompt: str, cut: Span) -> tuple[Span, ...]:
        earlier = self._earlier(row)
        contents = {n: t["content"] for n, t in enumerate(earlier) if t["role"] == "assistant"}
        if not contents:
            return ()
        numbered = [
            turn | {"content": f"{_OPEN}turn{n}{_CLOSE}"} if n in contents else turn
            for n, turn in enumerate(earlier)
        ]
        outline = _STAND_IN.split(self._render(row, numbered)[0])
        found = find_responses(prompt, outline, contents, self._end_of_turn)
        ends, turns = self._token_ends(prompt, found.values()), earlier_turns(row)
        spans = after_cut({n: in_tokens(span, ends) for n, span in found.items()}, cut)
        return tuple(span for n, span in spans.items() if is_learnt(turns[n]))

    def _render(self, row: Row, earlier: list[Turn]) -> tuple[str, str]:
        """The prompt's text, and that text continued by the response."""
        instruction, context, output = (
            self._quote(row.get(column) or "") for column in ("instruction", "input", "output")
        )
        end = self._tokenizer.eos_token or ""
        if template := self.template_for(row.get("lang")):
            prompt = "".join(_written_out(turn, template, end) for turn in earlier)
            prompt += _filled(template, instruction, context)
            return prompt, prompt + output + end

        ask = {"role": "user", "content": f"{instruction}\n\n{context}" if context else instruction}
        turns = [*earlier, ask]
        if turns[0]["role"] == "system" and not self._has_system_role:
            system, first, *rest = turns
            turns = [first | {"content": f"{system['content']}\n\n{first['content']}"}, *rest]
        chat = self._tokenizer.apply_chat_template
        try:
            prompt = chat(turns, tokenize=False, add_generation_prompt=True)
            full = chat([*turns, {"role": "assistant", "content": output}], tokenize=False)
        except TemplateError as error:
            roles = ", ".join(turn["role"] for turn in turns[:10])
            raise InputError(
                f"The model's chat template refuses a row whose turns begin {roles}: "
                f"{first_line(error)}"
            ) from None
        return prompt, full if full.startswith(prompt) else prompt + output + end

    @cached_property
    def _has_system_role(self) -> bool:
        """Some chat templates refuse a system turn, and some leave it out without a word."""
        turns = [{"role": "system", "content": _CLOSE}, {"role": "user", "content": "a"}]
        try:
            return _CLOSE in self._tokenizer.apply_chat_template(turns, tokenize=False)
        except TemplateError:
            return False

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

    def _through_end_of_turn(self, response: list[int]) -> list[int]:
        """Drops what a chat template writes after the turn's end, such as a line break."""
        ends = [i for i, token in enumerate(response) if token in self._special_ids]
        return response[: ends[-1] + 1] if ends else response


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
