"""A predictor merged into its base model: one folder that transformers loads by itself."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import (
    AutoImageProcessor,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
)
from transformers.pytorch_utils import Conv1D

from fedloom.errors import InputError, JobError, first_line
from fedloom.recipe import LoraSettings, TaskSettings
from fedloom.storage.files import replacing_folder
from fedloom.tensors import Tensors
from fedloom.tensors.levels import unstacked
from fedloom.tensors.lora import factor_names, is_a, is_b
from tasks.base import Placement
from tasks.classification.adapted import with_new_head
from tasks.classification.mixture import is_mixture
from tasks.data.labels import Labels
from tasks.instruction.chat_format import ChatFormat
from tasks.instruction.chat_template import chat_template
from tasks.instruction.generation import greedy_settings
from tasks.instruction.prompts import Prompter
from tasks.models.lora_targets import tower_layers
from tasks.models.pretrained import Pretrained
from tasks.predictor import Predictor

_CLASSIFIERS: dict[str, Any] = {
    "text-classification": AutoModelForSequenceClassification,
    "image-classification": AutoModelForImageClassification,
}
_PEFT_PREFIX = "base_model.model."


@torch.no_grad()
def save_merged(predictor: Predictor, out: Path, dtype: str) -> str:
    """Returns the name of the class that loads the folder. The merge itself is in float32."""
    task = predictor.recipe.task
    if reason := _why_not(predictor):
        raise InputError(f"This predictor cannot be merged: {reason}. Use `fedloom predict`.")
    files = Pretrained.of_task(task, Placement())
    loader = _CLASSIFIERS.get(task.kind) or files.causal_class
    model = (_classifier if task.kind in _CLASSIFIERS else _language_model)(files, predictor)
    model.to(getattr(torch, dtype))
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise InputError(f"Some of the merged weights do not fit in {dtype}. Choose a wider type.")
    try:
        with replacing_folder(out) as folder:
            try:
                model.save_pretrained(folder)
                _save_preprocessing(files, task, model, folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)  # it is large, and its name is hidden
                raise
    except Exception as error:  # safetensors reports a full disk with an error of its own
        raise JobError(f"Cannot write {out}: {first_line(error)}") from error
    return str(loader.__name__)


def _why_not(predictor: Predictor) -> str | None:
    task = predictor.recipe.task
    if "prompts" in task.traits.offers:
        return "it is a soft prompt, and the model's weights have not changed"
    if task.is_own or not task.is_pretrained:
        return "it is a whole network already, and not one that transformers defines"
    if is_mixture(predictor.weights):
        return "it mixes two networks anew for each row"
    if task.uses_lora and (frozen := unstacked(predictor.weights)[0]):
        return f"it adds up the outputs of {len(frozen) + 1} networks, which no one network equals"
    return None


def _language_model(files: Pretrained, predictor: Predictor) -> Any:
    task = predictor.recipe.task
    model, missing = files.weights(files.causal_class, dtype=torch.float32)
    if missing:
        raise files.refusal(f"has no weights for {missing[0]}")
    _add_adapter(model, predictor.weights, predictor.recipe.lora)
    if task.kind == "instruction":  # so that a server answers as the model was scored
        stops = Prompter(files.tokenizer, task.templates, task.max_tokens).stop_tokens()
        model.generation_config = greedy_settings(model, stops)
    return model


def _save_preprocessing(files: Pretrained, task: TaskSettings, model: Any, folder: Path) -> None:
    if task.kind == "image-classification":
        files.open(AutoImageProcessor, "image processor").save_pretrained(folder)
        return
    is_chat = task.kind == "instruction"
    files.save_tokenizer(folder, _template_of_training(files.tokenizer, task) if is_chat else None)
    if tower_layers(model):
        files.save_processor(folder)


def _template_of_training(tokenizer: Any, task: TaskSettings) -> str:
    if tokenizer.chat_template:
        return ChatFormat(tokenizer).template
    opens_with_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    return chat_template(task.templates, opens_with_bos)


def _classifier(files: Pretrained, predictor: Predictor) -> Any:
    task, labels = predictor.recipe.task, Labels(predictor.recipe.task)
    model, head = with_new_head(files, _CLASSIFIERS[task.kind], len(labels))
    if task.uses_lora:
        _add_adapter(model, predictor.weights, predictor.recipe.lora)
        for name, tensor in predictor.weights.items():
            if not (is_a(name) or is_b(name)):
                _own(model, name.removeprefix(_PEFT_PREFIX), tensor.shape).copy_(tensor)
    else:
        _set_linear_head(model, head, predictor.weights)
    model.config.id2label = {number: labels.name(number) for number in range(len(labels))}
    model.config.label2id = {name: number for number, name in model.config.id2label.items()}
    model.config.problem_type = "single_label_classification"
    if task.kind == "text-classification":
        files.tell_padding(model)
    return model


def _set_linear_head(model: Any, head: list[str], weights: Tensors) -> None:
    """Levels on the same frozen features are linear, so their sum is one layer."""
    layers = [
        (path, layer)
        for name in head
        for path, layer in model.get_submodule(name).named_modules(prefix=name)
        if list(layer.parameters(recurse=False))
    ]
    if len(layers) != 1 or not isinstance(layers[0][1], nn.Linear):
        raise InputError(
            "This predictor cannot be merged: it is one linear layer, and the head of this kind of "
            "model is more than that. Use `fedloom predict`."
        )
    frozen, current = unstacked(weights)
    for name, tensor in current.items():
        total = sum((level[name] for level in frozen), tensor)
        _own(model, f"{layers[0][0]}.{name}", total.shape).copy_(total)


def _add_adapter(model: Any, adapter: Tensors, lora: LoraSettings) -> None:
    layers = dict(model.named_modules())
    for b, a in factor_names(adapter):
        path = a.removeprefix(_PEFT_PREFIX).partition(".lora_A.")[0]
        update = lora.alpha / lora.rank * (adapter[b] @ adapter[a])  # one scale at every rank
        layer = layers.get(path)
        if layer is not None and layer is model.get_output_embeddings():
            # An output layer that is tied to the embeddings would take them along.
            layer.weight = nn.Parameter(layer.weight.clone())
            for config in (model.config, model.config.get_text_config()):
                config.tie_word_embeddings = False
        if isinstance(layer, Conv1D):
            update = update.T
        _own(model, f"{path}.weight", update.shape).add_(update)


def _own(model: nn.Module, name: str, shape: torch.Size) -> torch.Tensor:
    try:
        found = model.get_parameter(name)
    except AttributeError:
        found = None
    if found is None or found.shape != shape or found.dtype != torch.float32:
        raise InputError(
            f"The base model has no {name} of shape {tuple(shape)} in full precision. Merge into "
            "the model that the job tuned, and not into another or a quantised copy."
        )
    return found
