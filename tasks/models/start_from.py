"""task.start_from: an earlier job's result, or any LoRA adapter that PEFT has saved."""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from huggingface_hub import snapshot_download

from fedloom.errors import InputError, first_line
from fedloom.recipe import Recipe, SiteRecipe
from fedloom.recipe.task_kinds import NO_MODEL, TABLE_KEYS
from fedloom.recipe.toml_file import validated
from fedloom.tensors import Tensors, from_bytes, to_bytes
from fedloom.tensors.lora import factor_names, is_a, is_b, tensor_at_rank
from tasks.predictor import DESCRIPTION, Predictor, load_predictor

_CONFIG, _WEIGHTS, _PICKLED = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
# Of [task]: without the first the weights mean something else, and the others may be changed.
_BINDING = ("labels", "multi_label", "tune", "pooling", "image_size", *TABLE_KEYS)
_SUGGESTED = ("label_columns", "positive", "max_tokens", "templates", "multiline", "window")
_NOT_PLAIN = ("use_dora", "layer_replication", "alora_invocation_tokens", "target_parameters")
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq")


@dataclass(frozen=True)
class Start:
    folder: Path

    @classmethod
    def find(cls, name: str) -> Self:
        if not (folder := Path(name)).is_absolute():
            try:
                return cls(Path(snapshot_download(name, allow_patterns=[_CONFIG, _WEIGHTS])))
            except Exception as error:  # the hub client raises many unrelated types
                raise _refusal(name, f"is no folder or hub adapter: {first_line(error)}") from error
        for own in (folder, folder / "adapter", folder / "model"):
            if (own / DESCRIPTION).is_file() or (own / _CONFIG).is_file():
                return cls(own)
        if sites := sorted(folder.glob(f"*/*/{DESCRIPTION}")):
            raise _refusal(name, f"has a model for each site. Name one, such as {sites[0].parent}")
        raise _refusal(name, "holds neither a finished job's result nor a PEFT adapter")

    def with_its_settings(self, recipe: Recipe) -> Recipe:
        """For those that the recipe leaves out."""
        tables, task = recipe.stated(), recipe.task
        if self._predictor:
            saved = self._predictor.recipe
            if task.model == NO_MODEL and saved.task.kind == task.kind:
                tables["task"]["model"] = saved.task.model
            self._require_same_model(saved.task.model, tables["task"]["model"])
            own = saved.task.model_dump(include={*_BINDING, *_SUGGESTED})
            for key in task.model_fields_set.intersection(_BINDING):
                if getattr(task, key) not in (own[key], []):
                    raise _refusal(self.folder, f"has task.{key} = {own[key]}. Leave that key out")
            tables["task"] = own | tables["task"] | {key: own[key] for key in _BINDING}
        else:
            self._require_same_model(self._config.get("base_model_name_or_path") or "", task.model)
            tables["task"] = {"tune": "lora", "pooling": "model"} | tables["task"]
            if task.traits.labelled and self._config.get("modules_to_save") and not task.labels:
                raise _refusal(self.folder, "does not name its labels. List them in task.labels")
        if config := self._config:
            rank = max([config["r"], *(config.get("rank_pattern") or {}).values()])
            found = {"rank": rank, "alpha": rank * _scale(config, "", config["r"])}
            if isinstance(targets := config.get("target_modules"), list):
                found["targets"] = sorted(targets)
            stated = tables.get("lora", {})
            tables["lora"] = (
                found if "rank" not in stated else {"targets": found.get("targets", ["all-linear"])}
            ) | stated
        return validated(Recipe, tables, "With task.start_from, the recipe")

    def in_place_of(self, fresh: Tensors, recipe: SiteRecipe) -> Tensors:
        """Its weights in the job's shapes. Layers and components that it lacks start anew."""
        given, lora = dict(self._weights), recipe.lora
        for b, a in factor_names(given) if self._config else ():
            if (rank := len(given[a])) > lora.rank:
                raise _refusal(self.folder, f"has the rank {rank}. Raise lora.rank")
            if a in fresh and b in given and given[a].shape[1:] == fresh[a].shape[1:]:
                scale = _scale(self._config, a, rank) * lora.rank / lora.alpha
                given[a] = torch.cat([given[a], fresh[a][rank:]])
                given[b] = tensor_at_rank(b, given[b] * scale, lora.rank)
        for name, tensor in given.items():
            if name not in fresh or tensor.shape != fresh[name].shape:
                hint = ". Check task.model and lora.targets" if is_a(name) or is_b(name) else ""
                raise _refusal(self.folder, f"has a {name} that does not fit the job's model{hint}")
        lacking = [name for name in fresh.keys() - given.keys() if not (is_a(name) or is_b(name))]
        if lacking and (self._predictor or recipe.method.traits.only_scores):
            raise _refusal(self.folder, f"has no {min(lacking)}")
        return {name: given.get(name, new).to(new.dtype) for name, new in fresh.items()}

    @property
    def fingerprint(self) -> str:
        return hashlib.sha256(to_bytes(self._weights)).hexdigest()

    def _require_same_model(self, its: str, ours: str) -> None:
        """A folder may have been moved or renamed, so only names can be told apart."""
        if its and its != ours and not any(name.startswith(("/", ".")) for name in (its, ours)):
            raise _refusal(self.folder, f"was trained on {its}, and task.model is {ours}")

    @cached_property
    def _predictor(self) -> Predictor | None:
        return load_predictor(self.folder) if (self.folder / DESCRIPTION).exists() else None

    @cached_property
    def _config(self) -> dict[str, Any]:
        if self._predictor and not (self.folder / _CONFIG).exists():
            return {}
        try:
            config = dict(json.loads((self.folder / _CONFIG).read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise _refusal(self.folder, f"has no usable {_CONFIG}: {first_line(error)}") from error
        is_rebased = str(config.get("init_lora_weights")).startswith(_CHANGES_THE_BASE)
        if config.get("peft_type") != "LORA" or is_rebased or any(map(config.get, _NOT_PLAIN)):
            raise _refusal(self.folder, "is no plain LoRA adapter. Merge it into its model instead")
        return config

    @cached_property
    def _weights(self) -> Tensors:
        if self._predictor:
            return self._predictor.weights
        try:
            if (self.folder / _WEIGHTS).exists():
                found = from_bytes((self.folder / _WEIGHTS).read_bytes())
            else:
                found = torch.load(self.folder / _PICKLED, map_location="cpu", weights_only=True)
        except Exception as error:  # those of the disk, of safetensors and of pickle
            raise _refusal(self.folder, f"has no usable weights: {first_line(error)}") from error
        return {name: tensor.float() for name, tensor in found.items()}


def _scale(config: dict[str, Any], name: str, rank: int) -> float:
    from peft.utils.other import get_pattern_key  # PEFT takes seconds to import

    alphas = config.get("alpha_pattern") or {}
    path = name.removeprefix("base_model.model.").partition(".lora_A.")[0]
    alpha = alphas.get(get_pattern_key(list(alphas), path), config["lora_alpha"])
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _refusal(source: object, reason: str) -> InputError:
    return InputError(f"task.start_from: {source} {reason}.")
