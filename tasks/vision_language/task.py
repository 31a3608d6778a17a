"""The vision-language task: an image gets the label whose prompted name is most like it.

The weights are up to two prompts. The local one predicts if it is there, else the global one, and
with neither, the plain words. With a `MIX`, that share of the logits is the global prompt's.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy

from fedloom.errors import InputError
from fedloom.recipe import SiteRecipe, TaskSettings
from fedloom.recipe.task_kinds import GLOBAL, LOCAL, MIX
from fedloom.tensors import Tensors, packed_digest, save_tensors, to_bytes
from tasks.base import Columns, Placement, Row
from tasks.classification.classifier import WEIGHTS_FILE
from tasks.classification.scores import hits, pooled
from tasks.data.images import made_up_image
from tasks.data.labels import Labels
from tasks.models.pretrained import Pretrained
from tasks.vision_language.feature_cache import FeatureCache
from tasks.vision_language.towers import Towers

_START_DEVIATION = 0.02
_REMEMBERED_PROMPTS = 8


@dataclass(eq=False, slots=True)
class Pictured:
    image: bytes
    label: int
    features: torch.Tensor | None = None  # found when first needed
    length = 0  # the text tower is the whole cost, so a batch is never cut into several passes
    truncated = False
    language = None


class VisionLanguageTask:
    inputs = images = ("image",)

    def __init__(self, recipe: SiteRecipe, placement: Placement | None = None) -> None:
        self.labels = Labels(recipe.task)
        self._recipe = recipe
        self._placement = placement or Placement()
        files = Pretrained.of_task(recipe.task, self._placement)
        self._towers = Towers(files, self._placement.device)
        self._weights: Tensors = {}
        self._remembered: Tensors = {}  # the labels' features, by the digest of their prompt

    @staticmethod
    def columns_for(settings: TaskSettings) -> Columns:
        return Columns.labelled("image", settings.label_columns, is_image=True)

    def check(self, languages: Collection[str]) -> None:
        self.labels.require_choice()
        self._require_usable(self._towers)
        for site, name in self._recipe.task.site_models.items():
            theirs = Towers(Pretrained(name, self._placement, key=f"task.site_models.{site}"))
            if theirs.width != self._towers.width:
                raise theirs.files.refusal(
                    f"embeds words in {theirs.width} numbers, and task.model in "
                    f"{self._towers.width}, so they cannot share a prompt"
                )
            self._require_usable(theirs)

    def initial_weights(self, seed: int) -> Tensors:
        return {GLOBAL: self.new_prompt(self._recipe.prompt.length, seed)}

    def new_prompt(self, length: int, seed: int) -> torch.Tensor:
        """From words, it ends in as many of their last tokens as fit, and the rest is random."""
        generator, settings = torch.Generator().manual_seed(seed), self._recipe.prompt
        drawn = _START_DEVIATION * torch.randn(length, self._towers.width, generator=generator)
        if settings.start == "random":
            return drawn
        return torch.cat([drawn, self._towers.words(settings.words)])[-length:].clone()

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.network.parameters())

    def last_layer(self, weights: Tensors) -> list[str]:
        return []

    def encode(self, rows: Sequence[Row]) -> list[Pictured]:
        return [Pictured(row["image"], label) for row, label in self.labels.known(rows)]

    def dummy_examples(self) -> list[Pictured]:
        return [Pictured(made_up_image(number), number) for number in range(2)]

    @property
    def network(self) -> torch.nn.Module:
        network: torch.nn.Module = self._towers.model
        return network

    def load(self, weights: Tensors, training: bool) -> Tensors:
        self._weights = {n: t.to(self._placement.device, copy=True) for n, t in weights.items()}
        return self._weights

    def label_features(self, prompts: Sequence[torch.Tensor]) -> torch.Tensor:
        """Of shape (prompt, label, feature). The prompts share their passes."""
        return self._towers.text_features(prompts, self._names)

    def losses_with(
        self, label_features: torch.Tensor, examples: Sequence[Pictured]
    ) -> torch.Tensor:
        return _losses(
            self._towers.logits(self._image_features(examples), label_features), examples
        )

    def losses(self, examples: Sequence[Pictured]) -> torch.Tensor:
        return _losses(self._logits(examples), examples)

    @torch.no_grad()
    def extra_scores(self, examples: Sequence[Pictured]) -> dict[str, list[float]]:
        return {"accuracy": hits(self._logits(examples).cpu(), _labels(examples))}

    @torch.no_grad()
    def pooled_scores(self, examples: Sequence[Pictured]) -> dict[str, float]:
        return pooled(self._logits(examples).cpu(), _labels(examples))

    @torch.no_grad()
    def classify(self, rows: Sequence[Row]) -> torch.Tensor:
        return self._logits([Pictured(row["image"], 0) for row in rows]).softmax(dim=1).cpu()

    def export(self, weights: Tensors, folder: Path) -> None:
        save_tensors(weights, folder / WEIGHTS_FILE)

    def _logits(self, examples: Sequence[Pictured]) -> torch.Tensor:
        weights = self._weights
        prompt = weights.get(LOCAL, weights.get(GLOBAL))
        texts = self._features_of(
            self._towers.words(self._recipe.prompt.words) if prompt is None else prompt
        )
        if MIX in weights:
            texts = texts.lerp(self._features_of(weights[GLOBAL]), weights[MIX])
        return self._towers.logits(self._image_features(examples), texts)

    def _features_of(self, prompt: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            return self.label_features([prompt])[0]
        digest = packed_digest(to_bytes({"prompt": prompt.detach().cpu()}))
        if digest not in self._remembered:
            self._remembered = dict(list(self._remembered.items())[-_REMEMBERED_PROMPTS:])
            self._remembered[digest] = self.label_features([prompt])[0]
        return self._remembered[digest]

    def _image_features(self, examples: Sequence[Pictured]) -> torch.Tensor:
        found = []
        for one in examples:
            if one.features is None:
                one.features = self._cache.features(one.image, self._towers.image_features)
            found.append(one.features)
        return torch.stack(found)

    def _require_usable(self, towers: Towers) -> None:
        settings = self._recipe.prompt
        towers.require_end_token()
        towers.image_features(made_up_image(0))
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
    def _cache(self) -> FeatureCache:
        towers = self._towers
        maker = towers.files.fingerprint() + towers.processor.to_json_string()
        return FeatureCache(self._placement.feature_cache, maker)


def readable(label: str) -> str:
    return " ".join(label.replace("_", " ").split())


def _labels(examples: Sequence[Pictured]) -> torch.Tensor:
    return torch.tensor([example.label for example in examples])


def _losses(logits: torch.Tensor, examples: Sequence[Pictured]) -> torch.Tensor:
    return cross_entropy(logits, _labels(examples).to(logits.device), reduction="none")
