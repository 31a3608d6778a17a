"""The token-classification task: a pretrained encoder with LoRA tags each word of a text.

A row stays one example, however many windows it fills, so that it is clipped and scored whole.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForTokenClassification

from fedloom.errors import InputError
from fedloom.scores.clinical import ENTITY_F1
from fedloom.tensors import Tensors
from tasks.base import Columns, Row
from tasks.built_in_columns import ENTITIES
from tasks.data.labels import Labels
from tasks.data.rows.entities import WORDS, Span, entities_in, spans_in
from tasks.entities.windows import Windowed
from tasks.models.batching import micro_batches
from tasks.models.new_head import WithNewHead

_PASS_TOKENS = 1024
_LINES = """
tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
inputs = tokenizer("A text.", truncation=True, return_tensors="pt")
tags = model(**inputs).logits[0].argmax(dim=1)  # a word has the tag of its first token
print([(token, labels[tag]) for token, tag in zip(inputs.tokens(), tags)])
"""


@dataclass(frozen=True, slots=True)
class Tagged:
    text: Windowed
    tags: Tensor  # of its words
    spans: list[Span]
    language: str | None
    truncated: bool = False

    @property
    def length(self) -> int:
        return max(self.text.length, 1)


class TokenClassification(WithNewHead):
    auto_class = AutoModelForTokenClassification
    peft_task_type = "TOKEN_CLS"
    columns = ENTITIES
    input_columns = Columns(("text",), (), (), shape="entities")
    batch_size = 256

    _last_read: tuple[Sequence[Tagged], list[Tensor]] | None = None

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.recipe.task)

    @cached_property
    def output_names(self) -> list[str]:
        return ["O", *(f"{prefix}-{name}" for name in self.labels.names for prefix in "BI")]

    def build_model(self) -> torch.nn.Module:
        self.pretrained.tell_padding(self._adapted.peft.get_base_model())
        return self._adapted.peft

    def lines_to_predict(self) -> str:
        return _LINES

    def check(self, languages: Collection[str]) -> None:
        if not self.labels:
            raise InputError("task.labels: no row has an entity, so there is nothing to learn.")
        if tags := [name for name in self.labels.names if name == "O" or name[:2] in ("B-", "I-")]:
            raise InputError(f"task.labels lists types such as Disease, and {tags[0]} is a tag.")
        if not self.pretrained.tokenizer.is_fast:
            raise self.pretrained.refusal("has no fast tokenizer, which tells where tokens stand")
        super().check(languages)

    def encode(self, rows: Sequence[Row]) -> list[Tagged]:
        return [self._tagged(row) for row in rows]

    def dummy_examples(self) -> list[Tagged]:
        return self.encode([{"text": "a b " * (1 + 2 * number)} for number in range(3)])

    def load(self, weights: Tensors, training: bool) -> Tensors:
        self._last_read = None
        return super().load(weights, training)

    def losses(self, examples: Sequence[Tagged]) -> Tensor:
        """The mean over a row's words."""
        tags = pad_sequence([one.tags for one in examples], True, -100).to(self.placement.device)
        each = cross_entropy(self._logits(examples).mT, tags, reduction="none")
        return each.sum(dim=1) / (tags >= 0).sum(dim=1).clamp(min=1)

    def predictions(self, examples: Sequence[Tagged]) -> list[tuple[Any, Any]]:
        """The spans that are found, and the row's own."""
        pairs = zip(examples, self._chances(examples), strict=True)
        return [([span for span, _ in self._found(*pair)], pair[0].spans) for pair in pairs]

    def extra_scores(self, examples: Sequence[Tagged]) -> dict[str, list[Any]]:
        pairs = self.predictions(examples)
        return {ENTITY_F1.name: [(2 * len({*a} & {*b}), len(a) + len(b)) for a, b in pairs]}

    def predict(self, rows: Sequence[Row], max_new_tokens: int) -> list[dict[str, Any]]:
        examples, lines = self.encode(rows), []
        for row, example, chances in zip(rows, examples, self._chances(examples), strict=True):
            found = dict(self._found(example, chances))
            spans = [
                span._asdict() | {"text": row["text"][span.start : span.end], "probability": chance}
                for span, chance in found.items()
            ]
            tags = self._tags(list(found), example.text)
            named = {"predicted_tags": [self.output_names[tag] for tag in tags.tolist()]}
            lines.append({"prediction": spans} | (named if row.get(WORDS) else {}))
        return lines

    def _tagged(self, row: Row) -> Tagged:
        """An entity whose type task.labels does not list is passed over."""
        text = Windowed.of(row, self.pretrained.tokenizer, self._max_tokens)
        spans = [
            span._replace(label=self.labels.name(number))
            for span in spans_in(row.get("spans") or "[]")
            for number in self.labels.among([span.label])
        ]
        return Tagged(text, self._tags(spans, text), spans, self._language(row))

    def _tags(self, spans: Sequence[Span], text: Windowed) -> Tensor:
        starts, ends = np.array(text.words, dtype=int).reshape(-1, 2).T
        tags = torch.zeros(len(starts), dtype=torch.long)
        for start, end, label in spans:
            inside = tags[ends.searchsorted(start, "right") : starts.searchsorted(end)]
            inside[:] = self.output_names.index(f"I-{label}")
            inside[:1] = self.output_names.index(f"B-{label}")
        return tags

    def _found(self, example: Tagged, chances: Tensor) -> list[tuple[Span, float]]:
        """Each with the mean probability of its words' tags."""
        (best, tags), words = chances.max(dim=1), example.text.words
        return [
            (
                Span(words[first][0], words[past - 1][1], label),
                round(float(best[first:past].mean()), 4),
            )
            for first, past, label in entities_in([self.output_names[t] for t in tags.tolist()])
        ]

    @torch.no_grad()
    def _chances(self, examples: Sequence[Tagged]) -> list[Tensor]:
        """The last ones are kept, since one score after another asks for them."""
        if self._last_read is None or self._last_read[0] is not examples:
            found: dict[int, Tensor] = {}
            for part in micro_batches([one.length for one in examples], _PASS_TOKENS):
                chances = self._logits([examples[n] for n in part]).softmax(dim=2).cpu()
                found |= dict(zip(part, chances, strict=True))
            self._last_read = examples, [found[n][: len(e.tags)] for n, e in enumerate(examples)]
        return self._last_read[1]

    def _logits(self, examples: Sequence[Tagged]) -> Tensor:
        """Of shape (row, word, tag). Each row gets as many windows, by which DP-SGD parts them."""
        count, padding = max(len(one.text.windows) or 1 for one in examples), self._padding
        windows = [w for one in examples for w in [*one.text.windows, *[padding] * count][:count]]
        tokens, device = pad_sequence(windows, True, int(padding)), self.placement.device
        mask = pad_sequence([torch.ones_like(window) for window in windows], True)
        logits = self.network(input_ids=tokens.to(device), attention_mask=mask.to(device)).logits
        window, place = pad_sequence([one.text.readings.T for one in examples], True).unbind(dim=2)
        found: Tensor = logits[window + count * torch.arange(len(examples))[:, None], place]
        return found

    @cached_property
    def _padding(self) -> Tensor:
        self.pretrained.require_padding()
        return torch.tensor([self.pretrained.tokenizer.pad_token_id])

    @cached_property
    def _max_tokens(self) -> int:
        return self.pretrained.encoder_tokens(self.recipe.task.max_tokens)
