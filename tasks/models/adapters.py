"""LoRA adapters on a base model through PEFT: laying them out, swapping them, saving them."""

import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from peft import LoraConfig, LoraModel, PeftModel, get_peft_model

from fedloom.errors import InputError, first_line
from fedloom.recipe import LoraSettings, TaskSettings
from fedloom.tensors import Tensors, save_tensors
from fedloom.tensors.lora import is_a, is_b, rank_of
from tasks.models.fused_lora import fuse
from tasks.models.lora_targets import find_layers, names_for_peft, tower_layers

WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."


class AdaptedModel:
    """One base model with a PEFT adapter per rank, into which each site's weights are copied."""

    def __init__(
        self,
        base: Any,
        settings: LoraSettings,
        task_type: str | None,
        head: Sequence[str] = (),
    ) -> None:
        """`head` names the modules that are trained in full, and so get no adapter."""
        self._settings = settings
        self._task_type = task_type
        self._head = list(head)
        slot = _slot(settings.rank)
        layers, towers = find_layers(base, settings.targets, head), tower_layers(base)
        if not (adapted := layers.keys() - towers):
            raise InputError("lora.targets: none of these layers is one that the task can adapt.")
        self._targets = names_for_peft(base, adapted)
        self._tower_shapes = {
            f"{_PREFIX}{path}.lora_{factor}.weight": shape
            for path, layer in layers.items()
            if path in towers and isinstance(layer, torch.nn.Linear)
            for factor, shape in (
                ("A", (settings.rank, layer.in_features)),
                ("B", (layer.out_features, settings.rank)),
            )
        }
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PEFT narrates choices that it makes correctly
            try:
                peft = get_peft_model(base, self._config(settings.rank), slot)
            except ValueError as error:
                raise InputError(f"lora.targets: {first_line(error)}") from error
        assert isinstance(peft, PeftModel)
        fuse(peft)
        self.peft = peft
        self.factors = self._find_parameters(slot, settings.rank)  # of the adapter of full rank
        self.head: Tensors = {
            path: parameter
            for path, parameter in peft.named_parameters()
            if path.startswith(tuple(f"{_PREFIX}{module}." for module in head))
        }
        self._slots = {slot: self.factors}
        self._active = [slot]

    def initial_weights(self, seed: int, with_towers: bool = False) -> Tensors:
        """PEFT's default start, from our own generator so that it follows from the seed alone."""
        generator = torch.Generator().manual_seed(seed)
        shapes = {name: tuple(parameter.shape) for name, parameter in self.factors.items()}
        weights = {}
        for name, shape in sorted((shapes | self._tower_shapes if with_towers else shapes).items()):
            weights[name] = torch.zeros(shape)
            if is_a(name):
                bound = 1 / math.sqrt(shape[1])
                weights[name].uniform_(-bound, bound, generator=generator)
        return weights

    def load(self, weights: Tensors, frozen: Tensors | None = None) -> Tensors:
        """Copies straight into the parameters; PEFT's own helpers take 0.4 s on a 135M model.

        The adapter `frozen` acts beside the other, and is not trained.
        """
        wanted = {_slot(rank_of(weights)): weights}
        if frozen:
            wanted[_slot(rank_of(frozen), "frozen")] = frozen
        for slot in wanted.keys() - self._slots.keys():
            rank = rank_of(wanted[slot])
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self.peft.add_adapter(slot, self._config(rank))
            self._slots[slot] = self._find_parameters(slot, rank)
        if list(wanted) != self._active:
            self._active = list(wanted)
            cast(LoraModel, self.peft.base_model).set_adapter(self._active)
        with torch.no_grad():
            for slot, values in wanted.items():
                for name, parameter in self._slots[slot].items():
                    parameter.copy_(values[name])
                    parameter.grad = None
                    if values is frozen:
                        parameter.requires_grad_(False)
        return self._slots[self._active[0]] | self.idle(weights)

    def idle(self, weights: Tensors) -> Tensors:
        """Stand-ins for factors in an image or audio tower, which no text passes through.

        A job's checkpoint may have them, and its sites must then send them back.
        """
        device = next(iter(self.factors.values())).device
        return {
            name: torch.nn.Parameter(tensor.to(device, copy=True))
            for name, tensor in weights.items()
            if name in self._tower_shapes
        }

    def without_idle(self, weights: Tensors) -> Tensors:
        """In frozen levels too."""
        towers = self._tower_shapes
        return {name: t for name, t in weights.items() if name.rpartition("/")[2] not in towers}

    def export(self, weights: Tensors, folder: Path, task: TaskSettings) -> None:
        """Writes the two files that `PeftModel.from_pretrained` reads."""
        config = self._config(rank_of(weights))
        resolved = self.peft.peft_config[_slot(self._settings.rank)]
        assert isinstance(resolved, LoraConfig)
        config.fan_in_fan_out = resolved.fan_in_fan_out
        config.base_model_name_or_path, config.revision = task.model, task.revision
        config.inference_mode = True
        config.task_type, config.modules_to_save = self._task_type, self._head or None
        config.save_pretrained(str(folder))
        save_tensors(self.without_idle(weights), folder / WEIGHTS_FILE)

    def _config(self, rank: int) -> LoraConfig:
        settings = self._settings
        alpha = settings.alpha * rank / settings.rank  # one scale at every rank
        return LoraConfig(
            task_type=None if self._head else self._task_type,  # or PEFT would copy the head
            r=rank,
            lora_alpha=int(alpha) if alpha.is_integer() else alpha,  # type: ignore[arg-type]
            lora_dropout=settings.dropout,
            target_modules=list(self._targets),
        )

    def _find_parameters(self, slot: str, rank: int) -> Tensors:
        """Keyed and ordered by the names in a saved adapter."""
        found: Tensors = {}
        for path, parameter in self.peft.named_parameters():
            parts = path.split(".")
            if slot not in parts:
                continue
            name = ".".join(part for part in parts if part != slot)
            is_factor = (is_a(name) or is_b(name)) and parameter.ndim == 2
            if not is_factor or parameter.shape[0 if is_a(name) else 1] != rank:
                raise InputError(
                    f"lora.targets: {name} does not belong to a plain linear layer, so it cannot "
                    "be merged. List the linear layers to adapt, such as q_proj and v_proj."
                )
            found[name] = parameter
        return dict(sorted(found.items()))


def _slot(rank: int, role: str = "rank") -> str:
    return f"{role}_{rank}"
