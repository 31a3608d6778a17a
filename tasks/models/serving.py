"""A predictor merged into its base model: one folder that transformers loads by itself."""

import shutil
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from fedloom.errors import InputError, JobError, first_line
from fedloom.recipe import LoraSettings
from fedloom.storage.files import replacing_folder
from fedloom.tensors import Tensors
from fedloom.tensors.lora import factor_names, is_a, is_b
from tasks.predictor import Predictor
from tasks.registry import build_task

_PEFT_PREFIX = "base_model.model."


@torch.no_grad()
def save_merged(predictor: Predictor, out: Path, dtype: str) -> str:
    """Returns what loads the folder. The merge itself is in float32."""
    task = build_task(predictor.recipe)
    model, loader = task.merged(predictor.weights)
    model.to(getattr(torch, dtype))
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        raise InputError(f"Some of the merged weights do not fit in {dtype}. Choose a wider type.")
    try:
        with replacing_folder(out) as folder:
            try:
                task.save_merged(model, folder)
            except BaseException:
                shutil.rmtree(folder, ignore_errors=True)  # it is large, and its name is hidden
                raise
    except Exception as error:  # safetensors reports a full disk with an error of its own
        raise JobError(f"Cannot write {out}: {first_line(error)}") from error
    return loader if isinstance(loader, str) else f"transformers' {loader.__name__}.from_pretrained"


def add_adapter(model: Any, adapter: Tensors, lora: LoraSettings) -> None:
    """With the head that it brings, if any."""
    for name, tensor in adapter.items():
        if not (is_a(name) or is_b(name)):
            parameter_of(model, name.removeprefix(_PEFT_PREFIX), tensor.shape).copy_(tensor)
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
        parameter_of(model, f"{path}.weight", update.shape).add_(update)


def parameter_of(model: nn.Module, name: str, shape: torch.Size) -> torch.Tensor:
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
