"""The instruction task: a causal model, LoRA adapters, and rows of instruction and response."""

import unicodedata
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import filterfalse
from pathlib import Path
from typing import Any

from fedloom.recipe.own_code import is_import_path
from fedloom.tensors import Tensors
from tasks.base import Columns, Row
from tasks.built_in_columns import INSTRUCTIONS
from tasks.causal.loss import Prompted
from tasks.causal.task import CausalTask
from tasks.data.languages import normalise_language
from tasks.instruction.bertscore import BertScorer
from tasks.instruction.chat_format import ChatFormat
from tasks.instruction.chat_template import chat_template
from tasks.instruction.generation import generate, greedy_settings
from tasks.instruction.prompts import Prompter


class InstructionTask(CausalTask):
    columns = INSTRUCTIONS
    input_columns = Columns(required=("instruction",), optional=("input", "lang"), content=())

    _last_scored: tuple[Sequence[Prompted], list[str]] | None = None

    def check(self, languages: Collection[str]) -> None:
        self._check_files()
        for language in sorted(languages):
            self._prompter.template_for(language)
        self._prompter.stop_tokens()  # a first use of the template and the tokenizer
        if "bertscore" in self.recipe.eval.metrics:
            self._bert_scorer.check()

    def encode(self, rows: Sequence[Row]) -> list[Prompted]:
        return [self._readable(self._prompter.encode(row)) for row in rows]

    def dummy_examples(self) -> list[Prompted]:
        texts = [("Count.", "One, two, three, four."), ("Say yes, please.", "Yes."), ("a", "b c")]
        return self.encode([{"instruction": ask, "output": answer} for ask, answer in texts])

    def load(self, weights: Tensors, training: bool) -> Tensors:
        self._last_scored = None
        return super().load(weights, training)

    def predictions(self, examples: Sequence[Prompted]) -> list[tuple[Any, Any]]:
        """The last responses are kept, since one score after another asks for them."""
        if self._last_scored is None or self._last_scored[0] is not examples:
            prompts = self._prompts_to_answer(examples)
            self._last_scored = examples, self._answers(prompts, self.recipe.eval.max_new_tokens)
        return list(zip(self._last_scored[1], (one.reference for one in examples), strict=True))

    def extra_scores(self, examples: Sequence[Prompted]) -> dict[str, list[float]]:
        scores: dict[str, list[float]] = {}
        for metric in filterfalse(is_import_path, self.recipe.eval.metrics):
            responses, references = map(list, zip(*self.predictions(examples), strict=True))
            if metric == "exact_match":
                scores[metric] = list(map(exact_match, responses, references))
            elif metric == "bertscore":
                scores[metric] = self._bert_scorer.f1(responses, references)
            else:
                from tasks.instruction.rouge import rouge_f1  # an optional extra

                scores[metric] = rouge_f1(metric, responses, references)
        return scores

    def predict(self, rows: Sequence[Row], max_new_tokens: int) -> list[dict[str, Any]]:
        asked = [{**row, "lang": normalise_language(row.get("lang") or "")} for row in rows]
        return [{"prediction": text} for text in self.respond(asked, max_new_tokens)]

    def respond(self, rows: Sequence[Row], max_new_tokens: int) -> list[str]:
        """The loaded adapter's response to each row."""
        return self._answers([self._prompter.prompt(row) for row in rows], max_new_tokens)

    def export(self, weights: Tensors, folder: Path) -> None:
        """With a tokenizer, if the base model's own would prompt the adapter otherwise."""
        super().export(weights, folder)
        own = self.pretrained.tokenizer
        if own.chat_template and (template := self._chat_template()) != own.get_chat_template():
            self.pretrained.save_tokenizer(folder, template)

    def merged(self, weights: Tensors) -> tuple[Any, Any]:
        """With the settings under which a server answers as the model was scored."""
        model, auto_class = super().merged(weights)
        model.generation_config = greedy_settings(model, self._prompter.stop_tokens())
        return model, auto_class

    def save_preprocessing(self, merged: Any, folder: Path) -> None:
        self.pretrained.save_for_text(merged, folder, self._chat_template())

    def _chat_template(self) -> str:
        if (tokenizer := self.pretrained.tokenizer).chat_template:
            return ChatFormat(tokenizer).template
        opens_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        return chat_template(self.recipe.task.templates, opens_with_bos)

    def _prompts_to_answer(self, examples: Sequence[Prompted]) -> list[list[int]]:
        """Where a row reasons, so does the model, within the tokens that a row may have."""
        prompts = [example.tokens[: example.prompt_length].tolist() for example in examples]
        if reasoning := [n for n, example in enumerate(examples) if example.reasons]:
            thoughts = self._generate([prompts[n] for n in reasoning], self._max_tokens)
            for n, thought in zip(reasoning, thoughts, strict=True):
                prompts[n] += self._prompter.closed_reasoning(thought)
        return prompts

    def _answers(self, prompts: list[list[int]], max_new_tokens: int) -> list[str]:
        return [self._prompter.answer_in(new) for new in self._generate(prompts, max_new_tokens)]

    def _generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[list[int]]:
        if positions := self.pretrained.positions:  # prompt and response must fit in together
            max_new_tokens = min(max_new_tokens, positions // 2)
            prompts = [prompt[max_new_tokens - positions :] for prompt in prompts]
        return generate(self._model.peft, prompts, self._prompter.stop_tokens(), max_new_tokens)

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.pretrained.tokenizer, self.recipe.task.templates, self._max_tokens)

    @cached_property
    def _bert_scorer(self) -> BertScorer:
        settings = self.recipe.eval
        model = self.placement.model_folders.get(settings.bertscore_model, settings.bertscore_model)
        return BertScorer(str(model), settings.bertscore_layer)


def exact_match(response: str, reference: str) -> float:
    """Apart from what no reader sees: the kind of white space, and how accents are encoded."""
    one, other = (unicodedata.normalize("NFC", text).split() for text in (response, reference))
    return float(one == other)
