"""The preference task: DPO (Rafailov et al., 2023) on a chosen and a rejected response.

The reference is the same model with its adapter switched off, so only one is in memory.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from fedloom.scores import REWARD_ACCURACY
from fedloom.tensors import Tensors
from fedloom.tensors.lora import is_b
from tasks.base import Row
from tasks.built_in_columns import PAIRS
from tasks.causal import packing
from tasks.causal.loss import Prompted, response_losses
from tasks.instruction.task import InstructionTask
from tasks.models.batching import micro_batches

_PASS_TOKENS = 1024
_TIE = 1e-3  # in log-probability: what rounding alone can give


@dataclass(eq=False, slots=True)
class Pair:
    chosen: Prompted
    rejected: Prompted
    reference: float | None = None  # the reference's lead for the chosen one, once it is known

    @property
    def length(self) -> int:
        return self.chosen.length + self.rejected.length

    @property
    def truncated(self) -> bool:
        return self.chosen.truncated or self.rejected.truncated

    @property
    def language(self) -> str | None:
        return self.chosen.language


class PreferenceTask(InstructionTask):
    """It answers a prompt as an instruction task does."""

    columns = PAIRS

    _margins: dict[Pair, float]  # under the loaded weights
    _is_reference: bool  # whether those change nothing, as at the start

    def encode(self, rows: Sequence[Row]) -> list[Any]:
        return [self._pair(row) for row in rows]

    def dummy_examples(self) -> list[Any]:
        texts = [("Count.", "One, two, three.", "No."), ("Say yes.", "Yes.", "Not so."), "abc"]
        return self.encode([dict(zip(self.columns.required, one, strict=True)) for one in texts])

    def longest_example(self) -> Any:
        return Pair(super().longest_example(), super().longest_example())

    def load(self, weights: Tensors, training: bool) -> Tensors:
        self.is_training, self._margins = training, {}
        factors = (one for name, one in weights.items() if is_b(name))
        self._is_reference = not (training or any(one.any() for one in factors))
        return super().load(weights, training=False)  # the reference has no dropout either

    def packs(self) -> bool:
        is_plain = self.is_training or not torch.is_grad_enabled()
        return is_plain and not self.recipe.privacy and packing.is_allowed(self._model.peft)

    def losses(self, examples: Sequence[Any]) -> torch.Tensor:
        if self._is_reference and not torch.is_grad_enabled():  # or rounding would break the ties
            self._margins |= dict.fromkeys(examples, 0.0)
            return -logsigmoid(torch.zeros(len(examples)))
        self._find_references([pair for pair in examples if pair.reference is None])
        leads = self._leads(examples, self.packs())
        margins = leads - leads.new_tensor([pair.reference for pair in examples])
        if not torch.is_grad_enabled():  # scoring asks for these next
            self._margins |= dict(zip(examples, margins.tolist(), strict=True))
        return -logsigmoid(self.recipe.task.beta * margins)

    @torch.no_grad()
    def extra_scores(self, examples: Sequence[Any]) -> dict[str, list[float]]:
        new = [pair for pair in examples if pair not in self._margins]
        for part in micro_batches([pair.length for pair in new], _PASS_TOKENS):
            self.losses([new[index] for index in part])
        margins = [self._margins[pair] for pair in examples]
        return {REWARD_ACCURACY.name: [0.5 if abs(m) < _TIE else float(m > 0) for m in margins]}

    def predictions(self, examples: Sequence[Any]) -> list[tuple[Any, Any]]:
        """The response that is generated, and the chosen one."""
        return super().predictions([pair.chosen for pair in examples])

    def _pair(self, row: Row) -> Pair:
        asked = {**row, "instruction": row["prompt"]}
        both = super().encode([asked | {"output": row[name]} for name in ("chosen", "rejected")])
        # A long response cuts its prompt, and the two must answer the same one.
        shortest = min(both, key=lambda one: one.prompt_length)
        prompt = shortest.tokens[: shortest.prompt_length]

        def after_prompt(one: Prompted) -> Prompted:
            tokens = np.concatenate([prompt, one.tokens[one.prompt_length :]])
            return replace(one, tokens=tokens, prompt_length=len(prompt), earlier_responses=())

        return Pair(after_prompt(both[0]), after_prompt(both[1]))

    def _leads(self, pairs: Sequence[Pair], packed: bool) -> torch.Tensor:
        """The chosen response's log-probability less the rejected one's."""
        rows = [row for pair in pairs for row in (pair.chosen, pair.rejected)]
        means = response_losses(self._model.peft, rows, packed)
        sums = means * means.new_tensor([int(row.is_label.sum()) for row in rows])
        return sums[1::2] - sums[::2]

    @torch.no_grad()
    def _find_references(self, pairs: Sequence[Pair]) -> None:
        """Each by itself, so that its rounding does not depend on when it is first met."""
        if pairs:
            with self._without_adapter():
                for pair in pairs:
                    pair.reference = self._leads([pair], self.packs()).item()

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        """PEFT would afterwards unfreeze a factor that the merging rule has frozen."""
        peft = self._model.peft
        was_trained = [(p, p.requires_grad) for p in peft.parameters()]
        try:
            with peft.disable_adapter():
                yield
        finally:
            for parameter, flag in was_trained:
                parameter.requires_grad = flag
