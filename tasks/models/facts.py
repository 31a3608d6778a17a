"""What the choice of a recipe's defaults must know of its model."""

from typing import Any

from fedloom.recipe import SiteRecipe
from fedloom.recipe.defaults import ModelFacts
from tasks.base import Placement
from tasks.registry import build_task


def model_facts(recipe: SiteRecipe, placement: Placement) -> ModelFacts:
    if not recipe.task.uses_lora:
        return ModelFacts()
    files = build_task(recipe, placement).pretrained
    config = files.config.get_text_config()
    width = getattr(config, "hidden_size", None)
    is_text = recipe.task.kind == "text-classification"
    return ModelFacts(
        width=width if isinstance(width, int) else ModelFacts.width,
        has_attention=recipe.task.kind != "image-classification" or _has_attention(config),
        prefers_mean=is_text and (files.is_sentence_embedder or _is_decoder(config)),
    )


def _has_attention(config: Any) -> bool:
    return any("heads" in key for key in config.to_dict().keys() - {"pruned_heads"})


def _is_decoder(config: Any) -> bool:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

    is_causal = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    return is_causal and type(config) not in MODEL_FOR_MASKED_LM_MAPPING
