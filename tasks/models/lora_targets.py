"""Which of a model's layers get LoRA factors."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from fedloom.errors import InputError, suggestion

_ALL_LINEAR = ["all-linear"]


def language_model(model: Any) -> Any:
    """The part that reads text, of a model that also has image or audio towers. Else the model."""
    config = model.config
    has_towers = config.get_text_config() is not config and not config.is_encoder_decoder
    return model.get_decoder() if has_towers else model


def tower_layers(model: Any) -> set[str]:
    """The paths of the layers that text never passes through."""
    reached = {*language_model(model).modules(), model.get_output_embeddings()}
    return {path for path, layer in _layers(model).items() if layer not in reached}


def find_layers(model: Any, wanted: list[str], head: Sequence[str]) -> dict[str, nn.Module]:
    """Those that `lora.targets` means, by their paths, in towers too.

    PEFT's own "all-linear" also takes in stacked experts, whose factors cannot be merged.
    """
    layers = _layers(model)
    if wanted == _ALL_LINEAR:
        output = model.get_output_embeddings()
        chosen = {path for path, one in layers.items() if _is_plain(one) and one is not output}
    else:
        chosen = {path for target in wanted for path in _named(target, layers)}
    heads = tuple(f"{module}." for module in head)
    return {path: layers[path] for path in chosen if not f"{path}.".startswith(heads)}


def names_for_peft(model: Any, chosen: Collection[str]) -> list[str]:
    """The layers' last names if those can mean no other part of the model, and else their paths."""
    parts = (*dict(model.named_modules()), *dict(model.named_parameters()))
    names = set(map(_last_name, chosen))
    is_clear = names.isdisjoint(_last_name(path) for path in parts if path not in chosen)
    return sorted(names if is_clear else chosen)


def _is_plain(layer: nn.Module) -> bool:
    """A router of experts may be a linear layer by its class, and yet return its choice."""
    return isinstance(layer, nn.Linear | Conv1D) and not hasattr(layer, "top_k")


def _named(target: str, layers: dict[str, nn.Module]) -> list[str]:
    """PEFT is content if any one target matches, and would skip a misspelt one."""
    if found := [path for path in layers if f".{path}".endswith(f".{target}")]:
        return found
    known = sorted(set(map(_last_name, layers)))
    raise InputError(
        f"lora.targets: the model has no layer {target!r}. {suggestion(target, known)}"
    )


def _layers(model: nn.Module) -> dict[str, nn.Module]:
    return {path: part for path, part in model.named_modules() if list(part.parameters(False))}


def _last_name(path: str) -> str:
    """With the name of its list, for a layer that has only a number."""
    names = path.split(".")
    return ".".join(names[-2 if names[-1].isdigit() else -1 :])
