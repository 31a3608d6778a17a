"""The text-generation task: a causal model that writes a text after a control code.

A code is a row's label, of one column or several, as in "category Dresses, rating 5:".
"""

import secrets
from collections.abc import Collection, Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np

from fedloom.errors import InputError, suggestion
from fedloom.recipe import SynthesisSettings
from tasks.base import Columns, Row
from tasks.causal.loss import Prompted
from tasks.causal.task import CausalTask
from tasks.data.labels import Labels
from tasks.models.pretrained import Pretrained
from tasks.synthesis.embedder import Embedder
from tasks.synthesis.sampling import Adjust, sample

_MIN_TEXT_TOKENS = 4
_SENTENCE_ENDS = (".", "!", "?", "。", "！", "？", "।")
_BATCH_ROWS, _BATCH_TOKENS = 256, 2**14


class TextGenerationTask(CausalTask):
    @cached_property
    def columns(self) -> Columns:
        return Columns.of(["text"], labels=self._labels.columns)

    @property
    def input_columns(self) -> Columns:
        return Columns(self.columns.labels, (), content=(), labels=self.columns.labels)

    def check(self, languages: Collection[str]) -> None:
        self._check_files()
        longest = max(map(len, self._prompts))
        if longest + _MIN_TEXT_TOKENS > self._max_tokens:
            raise InputError(
                f"task.max_tokens: the longest control code takes {longest} of {self._max_tokens} "
                "tokens, which leaves no room for a text. Raise it, or shorten the labels."
            )
        if self.recipe.method.traits.needs == "codes":
            self._check_judges()
        if self.recipe.task.multiline and self.pretrained.tokenizer.eos_token_id is None:
            raise self.pretrained.refusal("has no end token, which task.multiline needs")

    def encode(self, rows: Sequence[Row]) -> list[Prompted]:
        return [self._prompted(row["text"], code) for row, code in self._labels.known(rows)]

    def dummy_examples(self) -> list[Prompted]:
        return [self._prompted(text, 0) for text in ("One, two, three, four.", "Yes.", "b c")]

    def cells_of(self, text: str) -> dict[str, str]:
        return self._labels.cells(self._code(text))

    def check_inputs(self, rows: Sequence[Row]) -> None:
        self._codes(rows)

    def predict(self, rows: Sequence[Row], max_new_tokens: int) -> list[dict[str, Any]]:
        texts = self.write(self._codes(rows), self.recipe.synthesis, secrets.randbits(63))
        return [{"prediction": text} for text in texts]

    @property
    def batch_size(self) -> int:
        """How many texts to `write` at once."""
        return max(1, min(_BATCH_ROWS, _BATCH_TOKENS // self._max_tokens))

    def write(
        self,
        codes: Sequence[int],
        settings: SynthesisSettings,
        seed: int,
        adjust: Adjust | None = None,
    ) -> list[str | None]:
        """A text for each code from the loaded adapter, or None where it was cut off."""
        tokenizer = self.pretrained.tokenizer

        @cache
        def ends(token: int) -> bool:
            is_break = not self.recipe.task.multiline and "\n" in tokenizer.decode([token])
            return is_break or token == tokenizer.eos_token_id

        prompts = [tuple(self._prompts[code]) for code in codes]
        written = sample(self._model.peft, prompts, ends, self._max_tokens, settings, seed, adjust)
        return [None if tokens is None else self._text(tokens) for tokens in written]

    def _codes(self, rows: Sequence[Row]) -> list[int]:
        return [self._code(*(row[name].strip() for name in self._labels.columns)) for row in rows]

    def _code(self, *parts: str) -> int:
        """Of a label's cells, or of its whole name."""
        name, names = ", ".join(parts), self._labels.names
        if (found := names.index(name) if name in names else self._labels.find(parts)) is None:
            raise InputError(f"The model knows no label {name!r}. {suggestion(name, names)}")
        return found

    def _check_judges(self) -> None:
        """They are used last, when the privacy budget has been spent."""
        recipe, placement = self.recipe, self.placement
        Embedder.of_recipe(recipe, placement)
        if recipe.eval.tagger:
            from tasks.synthesis.entities import Tagger  # scikit-learn comes with an extra

            Tagger(Pretrained(recipe.eval.tagger, placement, key="eval.tagger"))
        if recipe.eval.classifier:
            Pretrained(recipe.eval.classifier, placement, key="eval.classifier").require_padding()

    def _text(self, tokens: list[int]) -> str:
        text: str = self.pretrained.tokenizer.decode(tokens, skip_special_tokens=True)
        # A token may hold a line break together with the text before or after it.
        return text.strip() if self.recipe.task.multiline else _one_line(text.partition("\n")[0])

    def _prompted(self, text: str, code: int) -> Prompted:
        prompt = self._prompts[code]
        if self.recipe.task.multiline:
            body, end = self._tokens(f" {text.strip()}"), [self.pretrained.tokenizer.eos_token_id]
        else:  # a pretrained model already ends a line, so no privacy is spent on teaching it to
            *body, last = self._tokens(f" {_one_line(text)}\n")
            end = [last]
        room = self._max_tokens - len(prompt)
        if is_cut := len(body) >= room:
            body, end = self._whole_sentences(body[: room - 1]) or body, self._ending
        tokens = np.array((prompt + body + end)[: self._max_tokens], dtype=np.int32)
        return self._readable(Prompted(tokens, len(prompt), is_cut, None, text))

    def _whole_sentences(self, tokens: list[int]) -> list[int]:
        """Cut anywhere else, long rows would teach the model never to end a text."""
        pieces = self.pretrained.tokenizer.batch_decode([[token] for token in tokens])
        ends = [n for n, piece in enumerate(pieces, start=1) if piece.endswith(_SENTENCE_ENDS)]
        return tokens[: max(ends, default=0)]

    @cached_property
    def _ending(self) -> list[int]:
        is_multiline = self.recipe.task.multiline
        return (
            [self.pretrained.tokenizer.eos_token_id] if is_multiline else self._tokens("a\n")[-1:]
        )

    def _tokens(self, text: str) -> list[int]:
        """A control token that a row spells out stays plain text."""
        tokens: list[int] = self.pretrained.tokenizer.encode(
            text, add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return tokens

    @cached_property
    def _labels(self) -> Labels:
        return Labels(self.recipe.task)

    @cached_property
    def _prompts(self) -> list[list[int]]:
        tokenizer = self.pretrained.tokenizer
        start = tokenizer.encode("a")[:1]
        opening = start if start == [tokenizer.bos_token_id] else []
        prompts = []
        for code in range(len(self._labels)):
            cells = self._labels.cells(code).items()
            parts = [value if column == "label" else f"{column} {value}" for column, value in cells]
            prompts.append(opening + self._tokens(", ".join(parts) + ":"))
        return prompts


def _one_line(text: str) -> str:
    return " ".join(text.split())
