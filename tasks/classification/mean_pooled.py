"""Text classification by one layer on the mean of a text's tokens.

Sentence embedders are trained to be read that way, and a decoder's last token says little of the
text. transformers has no such classifier, so a merged one is saved for sentence-transformers.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from fedloom.recipe import SiteRecipe
from fedloom.tensors import Tensors, save_tensors
from fedloom.tensors.levels import unstacked
from tasks.base import Placement
from tasks.classification.head import Head
from tasks.classification.text import TextClassification
from tasks.models.pretrained import quietly

_HEAD = "classifier"
_LOADING = """
base = transformers.AutoModel.from_pretrained(name, revision=revision, dtype="float32")
base.classifier = torch.nn.Linear({width}, len(labels))  # the adapter brings its weights
"""
_LOGITS = """
tokens, mask = model(**inputs).last_hidden_state, inputs["attention_mask"][:, :, None]
logits = model.classifier((tokens * mask).sum(dim=1) / mask.sum(dim=1))
"""
_MODULES = {"": "Transformer", "1_Pooling": "Pooling", "2_Dense": "Dense"}


class WithLora(TextClassification):
    auto_class = AutoModel
    peft_task_type = None

    def with_new_head(self) -> tuple[Any, list[str]]:
        with quietly():  # transformers would report the pretraining head that it leaves out
            model, missing = self.pretrained.weights(AutoModel, dtype=torch.float32)
        if model.config.is_encoder_decoder:
            raise self.pretrained.refusal(
                'is an encoder-decoder, which needs task.tune = "lora" and task.pooling = "model"'
            )
        if lacking := [name for name in missing if not name.startswith("pooler.")]:
            raise self.pretrained.refusal(f"has no weights for {lacking[0]}")
        if hasattr(model, "pooler"):
            model.pooler = None
        model.add_module(_HEAD, nn.Linear(_width(model), len(self.labels)))
        model.register_forward_hook(_classify, with_kwargs=True)
        return model, [_HEAD]

    def lines_to_load(self) -> str:
        width = self._adapted.peft.get_base_model().get_submodule(_HEAD).in_features
        return _LOADING.format(width=width)

    def lines_for_logits(self) -> str:
        return _LOGITS

    def merged(self, weights: Tensors) -> tuple[Any, Any]:
        return super().merged(weights)[0], "sentence-transformers' SentenceTransformer"

    def save_merged(self, merged: Any, folder: Path) -> None:
        head = merged.get_submodule(_HEAD)
        delattr(merged, _HEAD)
        super().save_merged(merged, folder)
        kind = "sentence_transformers.models.{}".format
        files = {
            "modules.json": [
                {"idx": number, "name": str(number), "path": path, "type": kind(name)}
                for number, (path, name) in enumerate(_MODULES.items())
            ],
            "sentence_bert_config.json": {"max_seq_length": self._max_tokens},
            "1_Pooling/config.json": {
                "word_embedding_dimension": head.in_features,
                "pooling_mode_mean_tokens": True,
            },
            "2_Dense/config.json": {
                "in_features": head.in_features,
                "out_features": head.out_features,
                "activation_function": "torch.nn.modules.linear.Identity",
            },
        }
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
        weights = {f"linear.{name}": tensor for name, tensor in head.state_dict().items()}
        save_tensors(weights, folder / "2_Dense" / "model.safetensors")


class HeadAlone(Head):
    def __init__(self, recipe: SiteRecipe, placement: Placement | None = None) -> None:
        # An adapter starts at zero, so the seed has no part in the features.
        super().__init__(recipe, placement, WithLora(recipe, placement), seed=0)

    def merged(self, weights: Tensors) -> tuple[Any, Any]:
        """Levels on the same frozen features are linear, so their sum is one layer."""
        frozen, current = unstacked(weights)
        total = {name: sum((level[name] for level in frozen), t) for name, t in current.items()}
        return self.whole.merged(self.in_whole(total))

    def save_merged(self, merged: Any, folder: Path) -> None:
        self.whole.save_merged(merged, folder)


@torch.no_grad()
def _width(model: Any) -> int:
    """Not always the configuration's: some models project their last layer."""
    return int(model(input_ids=torch.ones(1, 2, dtype=torch.long)).last_hidden_state.shape[-1])


def _classify(model: Any, _: Any, options: dict[str, Any], output: Any) -> dict[str, torch.Tensor]:
    mask = options["attention_mask"][:, :, None]
    mean = output.last_hidden_state.where(mask > 0, 0).sum(dim=1) / mask.sum(dim=1)
    return {"logits": model.get_submodule(_HEAD)(mean)}
