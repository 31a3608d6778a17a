"""The vision-language task: an image gets the label whose prompted name is most like it.

The weights are up to two prompts. The local one predicts if it is there, else the global one, and
with neither, the plain words. With a `MIX`, that share of the logits is the global prompt's.
Or they are a head: a vector for each label, which started as the text tower's and was then fitted.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fedloom.errors import InputError
from fedloom.recipe import SiteRecipe
from fedloom.recipe.task_kinds import GLOBAL, LOCAL, MIX
from fedloom.tensors import Tensors, packed_digest, to_bytes
from tasks.base import Placement, Row, cannot_merge, targets_of
from tasks.classification.classifier import Classifier
from tasks.data.images import made_up_image
from tasks.models.examples import Prepared
from tasks.models.feature_cache import FeatureCache
from tasks.models.network import Model
from tasks.models.pretrained import Pretrained
from tasks.vision_language.towers import Towers

_START_DEVIATION = 0.02
_REMEMBERED_PROMPTS = 8


@dataclass(eq=False, slots=True)
class Pictured:
    image: bytes
    features: torch.Tensor | None = None  # found when first needed


class VisionLanguageTask(Classifier):
    inputs = images = ("image",)

    def __init__(self, recipe: SiteRecipe, placement: Placement | None = None) -> None:
        super().__init__(recipe, placement)
        self._weights: Tensors = {}
        self._is_head = False
        self._remembered: Tensors = {}  # the labels' features, by the digest of their prompt

    def build(self, classes: int) -> torch.nn.Module:
        return torch.nn.Linear(len(self.head_input(self.dummy_examples()[0])), classes)

    def parameter_count(self) -> int:
        return self._towers.parameter_count()

    def head_alone(self, seed: int) -> Classifier:
        return self

    def head_input(self, example: Prepared) -> torch.Tensor:
        return self._image_features([example.input])[0]

    def outputs(self, model: Model, inputs: list[Pictured]) -> torch.Tensor:
        found: torch.Tensor = model(self._image_features(inputs).to(self.placement.device))
        return found

    @torch.no_grad()
    def as_head(self, prompts: Tensors) -> Tensors:
        """That predicts as these prompts do."""
        self.load(prompts, training=False)
        weight = (self._towers.scale * self._texts()).cpu()
        return {"bias": torch.zeros(len(weight)), "weight": weight}

    def prepare(self, row: Row) -> Pictured:
        return Pictured(row["image"])

    def extent(self, prepared: Pictured) -> tuple[int, bool]:
        return 0, False  # the text tower is the whole cost, so a batch is never cut into passes

    def check(self, languages: Collection[str]) -> None:
        self.labels.require_choice()
        self._require_usable(self._towers)
        for site, name in self.recipe.task.site_models.items():
            theirs = Towers(Pretrained(name, self.placement, key=f"task.site_models.{site}"))
            if theirs.width != self._towers.width:
                raise theirs.files.refusal(
                    f"embeds words in {theirs.width} numbers, and task.model in "
                    f"{self._towers.width}, so they cannot share a prompt"
                )
            self._require_usable(theirs)

    def initial_weights(self, seed: int) -> Tensors:
        if self.recipe.privacy:  # it trains no prompt
            return self.as_head({})
        return {GLOBAL: self.new_prompt(self.recipe.prompt.length, seed)}

    def new_prompt(self, length: int, seed: int) -> torch.Tensor:
        """From words, it ends in as many of their last tokens as fit, and the rest is random."""
        generator, settings = torch.Generator().manual_seed(seed), self.recipe.prompt
        drawn = _START_DEVIATION * torch.randn(length, self._towers.width, generator=generator)
        if settings.start == "random":
            return drawn
        return torch.cat([drawn, self._towers.words(settings.words)])[-length:].clone()

    def last_layer(self, weights: Tensors) -> list[str]:
        return ["bias", "weight"] if "weight" in weights else []

    def load(self, weights: Tensors, training: bool) -> Tensors:
        self._is_head = "weight" in weights
        if self._is_head:
            return super().load(weights, training)
        self._weights = {n: t.to(self.placement.device, copy=True) for n, t in weights.items()}
        return self._weights

    def label_features(self, prompts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Of shape (prompt, label, feature). The prompts share their passes."""
        return self._towers.text_features(prompts, self._names)

    def losses_with(self, texts: torch.Tensor, examples: Sequence[Prepared]) -> torch.Tensor:
        """`texts` are the labels' features."""
        logits = self._logits(examples, texts)
        return self.loss(logits, targets_of(examples).to(logits.device))

    def losses(self, examples: Sequence[Prepared]) -> torch.Tensor:
        if self._is_head:
            return super().losses(examples)
        return self.losses_with(self._texts(), examples)

    @torch.no_grad()
    def fixed_outputs(self, examples: Sequence[Prepared]) -> torch.Tensor:
        if self._is_head:
            return super().fixed_outputs(examples)
        return self._logits(examples, self._texts()).cpu()

    def before_training(self, weights: Tensors) -> Tensors:
        return {}  # the plain words

    def merged(self, weights: Tensors) -> tuple[Any, Any]:
        raise cannot_merge(
            "it is a prompt or its labels' vectors, and the model's weights have not changed"
        )

    def _language(self, row: Row) -> None:
        return None  # its scores are not divided by language

    def _texts(self) -> torch.Tensor:
        weights = self._weights
        prompt = weights.get(LOCAL, weights.get(GLOBAL))
        texts = self._features_of(
            self._towers.words(self.recipe.prompt.words) if prompt is None else prompt
        )
        if MIX in weights:
            return texts.lerp(self._features_of(weights[GLOBAL]), weights[MIX])
        return texts

    def _features_of(self, prompt: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            return self.label_features([prompt])[0]
        digest = packed_digest(to_bytes({"prompt": prompt.detach().cpu()}))
        if digest not in self._remembered:
            self._remembered = dict(list(self._remembered.items())[-_REMEMBERED_PROMPTS:])
            self._remembered[digest] = self.label_features([prompt])[0]
        return self._remembered[digest]

    def _logits(self, examples: Sequence[Prepared], texts: torch.Tensor) -> torch.Tensor:
        images = self._image_features([example.input for example in examples])
        return self._towers.scale * images.to(texts.device) @ texts.T

    def _read_image(self, file: bytes) -> torch.Tensor:
        return self._towers.image_features(self.image(file))

    def _image_features(self, inputs: Sequence[Pictured]) -> torch.Tensor:
        found = []
        for one in inputs:
            if one.features is None:
                one.features = self._cache.features(one.image, self._read_image)
            found.append(one.features)
        return torch.stack(found)

    def _require_usable(self, towers: Towers) -> None:
        settings = self.recipe.prompt
        towers.require_end_token()
        towers.image_features(self.image(made_up_image(0)))
        longest = max(*settings.all_lengths, len(towers.words(settings.words)))
        read: dict[tuple[int, ...], str] = {}
        for name in map(self.labels.name, range(len(self.labels))):
            tokens = tuple(towers.name_tokens(readable(name)))
            if (twin := read.setdefault(tokens, name)) != name:
                raise InputError(
                    f"{towers.files.name} reads the labels {twin!r} and {name!r} as the same "
                    "words, so no prompt can tell them apart. Spell out what differs, as in "
                    '"A positive" for "A+".'
                )
            if longest + len(tokens) > towers.positions:
                raise InputError(
                    f"A prompt of {longest} tokens and the label {name!r} do not fit into the "
                    f"{towers.positions} tokens that {towers.files.name} reads. Shorten either."
                )

    @cached_property
    def _names(self) -> list[list[int]]:
        names = map(self.labels.name, range(len(self.labels)))
        return [self._towers.name_tokens(readable(name)) for name in names]

    @cached_property
    def _towers(self) -> Towers:
        return Towers(self.pretrained, self.placement)

    @cached_property
    def _cache(self) -> FeatureCache:
        maker = self.pretrained.fingerprint() + self.pretrained.image_processor.to_json_string()
        settings = self.settings.model_dump_json() if self.settings.model_dump() else ""
        window = self.recipe.task.window or ""
        coarse = "bfloat16" * (self._towers.dtype == torch.bfloat16)
        return FeatureCache(self.placement.feature_cache, f"{maker}{settings}{coarse}{window}")


def readable(label: str) -> str:
    return " ".join(label.replace("_", " ").split())
