"""Fedloom's LoRA strategy, for a Flower app of one's own.

Tensors go by the names that `peft.get_peft_model_state_dict` gives them.
"""

from typing import get_args

from fedloom.errors import InputError, suggestion
from fedloom.methods.base import Weighting
from fedloom.recipe.merge_rules import MERGE_RULES, MergeRule
from fedloom.tensors import Tensors, lora
from strategies.fedavg import LoraFedAvg
from strategies.merger import Merger


def lora_strategy(rule: str = "svd", weights: Weighting = "size") -> LoraFedAvg:
    """A Flower `Strategy` that trains on every connected node, and merges by `rule`."""
    _rule(rule)
    if weights not in get_args(Weighting):
        choices = suggestion(weights, get_args(Weighting))
        raise InputError(f"There is no weighting {weights!r}. {choices}")
    return LoraFedAvg(Merger(rule, weights))


def trains(name: str, rule: str = "svd") -> bool:
    """Whether a client trains the LoRA parameter of this name. Some rules freeze A."""
    return _rule(rule).trains_a or not lora.is_a(name)


def upload(adapter: Tensors, rule: str = "svd") -> Tensors:
    """The part of a client's trained adapter that the strategy expects back."""
    return lora.uploaded_part(adapter, _rule(rule))


def _rule(name: str) -> MergeRule:
    if name not in MERGE_RULES:
        raise InputError(f"There is no merging rule {name!r}. {suggestion(name, MERGE_RULES)}")
    return MERGE_RULES[name]
