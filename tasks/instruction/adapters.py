"""LoRA adapters on a base model through PEFT: laying them out, swapping them, saving them."""

import math
import warnings
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from peft import LoraConfig, PeftModel, get_peft_model

from fedloom.errors import InputError, first_line, suggestion
from fedloom.lora import is_a, is_b, rank_of
from fedloom.recipe import LoraSettings
from fedloom.tensors import Tensors

WEIGHTS_FILE = "adapter_model.safetensors"


class AdaptedModel:
    """One base model with a PEFT adapter per rank, into which each site's weights are copied."""

    def __init__(self, base: Any, settings: LoraSettings) -> None:
        self._settings = settings
        self._rank = settings.rank
        _require_targets(base, settings.targets)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT narrates choices that it makes correctly
            try:
                peft = get_peft_model(base, self._config(self._rank), _slot(self._rank))
            except ValueError as error:
                raise InputError(f"lora.targets: {first_line(error)}") from error
        assert isinstance(peft, PeftModel)
        self.peft = peft
        self._parameters = {self._rank: self._find_parameters(self._rank)}

    def initial_weights(self, seed: int) -> Tensors:
        """PEFT's default start, from our own generator so that it follows from the seed alone."""
        generator = torch.Generator().manual_seed(seed)
        weights = {}
        for name, parameter in self._parameters[self._settings.rank].items():
            weights[name] = torch.zeros(parameter.shape)
            if is_a(name):
                bound = 1 / math.sqrt(parameter.shape[1])
                weights[name].uniform_(-bound, bound, generator=generator)
        return weights

    def load(self, weights: Tensors) -> dict[str, torch.nn.Parameter]:
        """Copies straight into the parameters; PEFT's own helpers take 0.4 s on a 135M model."""
        rank = rank_of(weights)
        if rank not in self._parameters:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.peft.add_adapter(_slot(rank), self._config(rank))
            self._parameters[rank] = self._find_parameters(rank)
        if rank != self._rank:
            self.peft.set_adapter(_slot(rank))
            self._rank = rank
        with torch.no_grad():
            for name, parameter in self._parameters[rank].items():
                parameter.copy_(weights[name])
                parameter.grad = None
        return self._parameters[rank]

    def export(self, weights: Tensors, folder: Path, model: str, revision: str | None) -> None:
        """Writes the two files that `PeftModel.from_pretrained` reads."""
        config = self._config(rank_of(weights))
        resolved = self.peft.peft_config[_slot(self._settings.rank)]
        assert isinstance(resolved, LoraConfig)
        config.fan_in_fan_out = resolved.fan_in_fan_out
        config.base_model_name_or_path, config.revision = model, revision
        config.inference_mode = True
        config.save_pretrained(str(folder))
        tensors = {name: tensor.contiguous() for name, tensor in weights.items()}
        path = folder / WEIGHTS_FILE
        path.write_bytes(safetensors.torch.save(tensors, metadata={"format": "pt"}))

    def _config(self, rank: int) -> LoraConfig:
        settings = self._settings
        alpha = settings.alpha * rank / settings.rank  # one scale at every rank
        return LoraConfig(
            task_type="CAUSAL_LM",
            r=rank,
            lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # type: ignore[arg-type]
            lora_dropout=settings.dropout,
            target_modules="all-linear" if settings.targets == ["all-linear"] else settings.targets,
        )

    def _find_parameters(self, rank: int) -> dict[str, torch.nn.Parameter]:
        """Keyed and ordered by the names in a saved adapter."""
        found = {}
        for path, parameter in self.peft.named_parameters():
            parts = path.split(".")
            if _slot(rank) not in parts:
                continue
            name = ".".join(part for part in parts if part != _slot(rank))
            is_factor = (is_a(name) or is_b(name)) and parameter.ndim == 2
            if not is_factor or parameter.shape[0 if is_a(name) else 1] != rank:
                raise InputError(
                    f"lora.targets: {name} does not belong to a plain linear layer, so it cannot "
                    "be merged. List the linear layers to adapt, such as q_proj and v_proj."
                )
            found[name] = parameter
        return dict(sorted(found.items()))


def _require_targets(base: torch.nn.Module, targets: list[str]) -> None:
    """PEFT is content if any one target matches, and would skip a misspelt one."""
    layers = [name for name, module in base.named_modules() if list(module.parameters(False))]
    for target in targets:
        if targets != ["all-linear"] and not any(f".{n}".endswith(f".{target}") for n in layers):
            known = sorted({name.split(".")[-1] for name in layers})
            raise InputError(
                f"lora.targets: the model has no layer {target!r}. {suggestion(target, known)}"
            )


def _slot(rank: int) -> str:
    return f"rank_{rank}"
