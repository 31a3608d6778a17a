"""The instruction task: a causal model, LoRA adapters, and rows of instruction and response."""

from collections.abc import Collection, Sequence
from functools import cached_property
from pathlib import Path

from fedloom.recipe import TaskSettings
from fedloom.tensors import Tensors
from tasks.base import Columns, Row
from tasks.causal.loss import Prompted
from tasks.causal.task import CausalTask
from tasks.instruction.bertscore import BertScorer
from tasks.instruction.chat_format import ChatFormat
from tasks.instruction.generation import generate
from tasks.instruction.prompts import Prompter


class InstructionTask(CausalTask):
    columns = Columns(
        required=("instruction", "output"),
        optional=("input", "lang", "group"),
        content=("instruction", "input", "output"),
    )

    @classmethod
    def columns_for(cls, settings: TaskSettings) -> Columns:
        return cls.columns

    def check(self, languages: Collection[str]) -> None:
        self._check_files()
        for language in sorted(languages):
            self._prompter.template_for(language)
        self._prompter.stop_tokens()  # a first use of the template and the tokenizer
        if "bertscore" in self._recipe.eval.metrics:
            self._bert_scorer.check()

    def encode(self, rows: Sequence[Row]) -> list[Prompted]:
        return [self._readable(self._prompter.encode(row)) for row in rows]

    def dummy_examples(self) -> list[Prompted]:
        texts = [("Count.", "One, two, three, four."), ("Say yes, please.", "Yes."), ("a", "b c")]
        return self.encode([{"instruction": ask, "output": answer} for ask, answer in texts])

    def extra_scores(self, examples: Sequence[Prompted]) -> dict[str, list[float]]:
        settings = self._recipe.eval
        if not settings.metrics:
            return {}
        responses = self._answers(self._prompts_to_answer(examples), settings.max_new_tokens)
        references = [example.reference for example in examples]
        scores: dict[str, list[float]] = {}
        for metric in settings.metrics:
            if metric == "bertscore":
                scores[metric] = self._bert_scorer.f1(responses, references)
            else:
                from tasks.instruction.rouge import rouge_f1  # an optional extra

                scores[metric] = rouge_f1(metric, responses, references)
        return scores

    def respond(self, rows: Sequence[Row], max_new_tokens: int) -> list[str]:
        """The loaded adapter's response to each row."""
        return self._answers([self._prompter.prompt(row) for row in rows], max_new_tokens)

    def export(self, weights: Tensors, folder: Path) -> None:
        """With a tokenizer, if the base model's own would prompt the adapter otherwise."""
        super().export(weights, folder)
        if (own := self._files.tokenizer).chat_template:
            template = ChatFormat(own).template
            if template != own.get_chat_template():
                self._files.save_tokenizer(folder, template)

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
        if positions := self._files.positions:  # prompt and response must fit in together
            max_new_tokens = min(max_new_tokens, positions // 2)
            prompts = [prompt[max_new_tokens - positions :] for prompt in prompts]
        return generate(self._model.peft, prompts, self._prompter.stop_tokens(), max_new_tokens)

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self._files.tokenizer, self._recipe.task.templates, self._max_tokens)

    @cached_property
    def _bert_scorer(self) -> BertScorer:
        settings = self._recipe.eval
        model = self._placement.model_folders.get(
            settings.bertscore_model, settings.bertscore_model
        )
        return BertScorer(str(model), settings.bertscore_layer)
