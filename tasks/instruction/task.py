"""The instruction task: a causal model, LoRA adapters, and rows of instruction and response."""

from collections.abc import Collection, Sequence
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
)

from fedloom.errors import InputError, first_line
from fedloom.recipe import SiteRecipe
from fedloom.tensors import Tensors
from tasks.base import Columns, Placement, Row
from tasks.hub import find_model
from tasks.instruction.adapters import AdaptedModel
from tasks.instruction.bertscore import BertScorer
from tasks.instruction.generation import generate
from tasks.instruction.loss import response_losses
from tasks.instruction.prompts import Prompted, Prompter


class InstructionTask:
    columns = Columns(
        required=("instruction", "output"),
        optional=("input", "lang", "group"),
        content=("instruction", "input", "output"),
    )

    def __init__(self, recipe: SiteRecipe, placement: Placement | None = None) -> None:
        self._recipe = recipe
        self._placement = placement or Placement()
        folders = self._placement.model_folders
        self._folder = find_model(recipe.task.model, recipe.task.revision, folders=folders).folder

    def check(self, languages: Collection[str]) -> None:
        for language in sorted(languages):
            self._prompter.template_for(language)
        self._prompter.stop_tokens()  # a first use of the template and the tokenizer
        self._open_weights(device_map="meta")  # reads the files' headers, not the weights
        metrics = set(self._recipe.eval.metrics)
        if metrics & {"rouge1", "rougeL"} and not find_spec("rouge_score"):
            raise InputError('eval.metrics: ROUGE needs an extra. Run: pip install ".[rouge]"')
        if "bertscore" in metrics:
            self._bert_scorer.check()

    def initial_weights(self, seed: int) -> Tensors:
        return self._outline.initial_weights(seed)

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self._outline.peft.parameters())

    def encode(self, rows: Sequence[Row]) -> list[Prompted]:
        return [self._prompter.encode(row) for row in rows]

    def dummy_examples(self) -> list[Prompted]:
        texts = [("Count.", "One, two, three, four."), ("Say yes, please.", "Yes."), ("a", "b c")]
        return self.encode([{"instruction": ask, "output": answer} for ask, answer in texts])

    @property
    def network(self) -> torch.nn.Module:
        return self._model.peft

    def load(self, weights: Tensors, training: bool) -> dict[str, torch.nn.Parameter]:
        parameters = self._model.load(weights)
        self._model.peft.train(training)
        return parameters

    def losses(self, examples: Sequence[Prompted]) -> torch.Tensor:
        return response_losses(self._model.peft, examples)

    def extra_scores(self, examples: Sequence[Prompted]) -> dict[str, list[float]]:
        settings = self._recipe.eval
        if not settings.metrics:
            return {}
        prompts = [example.tokens[: example.prompt_length].tolist() for example in examples]
        responses = self._generate(prompts, settings.max_new_tokens)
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
        return self._generate([self._prompter.prompt(row) for row in rows], max_new_tokens)

    def export(self, weights: Tensors, folder: Path) -> None:
        self._outline.export(weights, folder, self._recipe.task.model, self._recipe.task.revision)

    def _generate(self, prompts: list[list[int]], max_new_tokens: int) -> list[str]:
        if self._positions:  # prompt and response must fit the model's context together
            max_new_tokens = min(max_new_tokens, self._positions // 2)
            prompts = [prompt[max_new_tokens - self._positions :] for prompt in prompts]
        stops = self._prompter.stop_tokens()
        responses = generate(self._model.peft, prompts, stops, max_new_tokens)
        return [self._tokenizer.decode(r, skip_special_tokens=True).strip() for r in responses]

    @cached_property
    def _model(self) -> AdaptedModel:
        # float32 whatever the checkpoint says: on most CPUs bfloat16 is many times slower.
        base = self._open_weights(dtype=torch.float32).to(self._placement.device)
        return AdaptedModel(base, self._recipe.lora)

    @cached_property
    def _outline(self) -> AdaptedModel:
        """The model's shapes without its weights, which is all that the coordinator needs."""
        with torch.device("meta"):
            return AdaptedModel(AutoModelForCausalLM.from_config(self._config), self._recipe.lora)

    @cached_property
    def _config(self) -> Any:
        config = self._open(AutoConfig, "configuration")
        # transformers gives an encoder such as BERT a causal head, but lets it see its labels.
        sees_ahead = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(
            config, "is_decoder", False
        )
        if sees_ahead or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InputError(
                f"task.model: {self._recipe.task.model} is a {config.model_type} model, not a "
                "causal language model."
            )
        return config

    @cached_property
    def _tokenizer(self) -> Any:
        tokenizer = self._open(AutoTokenizer, "tokenizer")
        # Given no files, transformers makes up a tokenizer with an empty vocabulary.
        if set(tokenizer.encode("a")) <= set(tokenizer.all_special_ids):
            raise InputError(f"task.model: {self._recipe.task.model} has no tokenizer files.")
        return tokenizer

    @cached_property
    def _positions(self) -> int | None:
        limit = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        return limit if isinstance(limit, int) and limit > 0 else None

    @cached_property
    def _prompter(self) -> Prompter:
        settings = self._recipe.task
        limit = min(settings.max_tokens, self._positions or settings.max_tokens)
        return Prompter(self._tokenizer, settings.templates, limit)

    @cached_property
    def _bert_scorer(self) -> BertScorer:
        settings = self._recipe.eval
        model = self._placement.model_folders.get(
            settings.bertscore_model, settings.bertscore_model
        )
        return BertScorer(str(model), settings.bertscore_layer)

    def _open_weights(self, **options: Any) -> Any:
        # Left on, use_kernels may fetch and run code from the hub.
        model, loading = self._open(
            AutoModelForCausalLM, "weights", output_loading_info=True, use_kernels=False, **options
        )
        if missing := sorted(loading["missing_keys"]):  # each worker would draw its own at random
            raise InputError(
                f"task.model: {self._recipe.task.model} has no weights for {missing[0]}, so it is "
                "not a whole causal language model."
            )
        return model

    def _open(self, auto_class: Any, part: str, **options: Any) -> Any:
        try:
            return auto_class.from_pretrained(self._folder, trust_remote_code=False, **options)
        except MemoryError:
            raise
        except Exception as error:  # transformers and safetensors share no error type
            raise InputError(
                f"task.model: cannot load the {part} of {self._recipe.task.model}: "
                f"{first_line(error)}"
            ) from error
