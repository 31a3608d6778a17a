"""The recipe's [method], [lora], [train] and [synthesis] tables."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedloom.catalog import MERGE_RULES, METHODS, MergeRule, Method, Weighting
from fedloom.errors import suggestion
from fedloom.recipe.sites import Role
from fedloom.recipe.values import CommaSeparated, Section, Text

DEFAULT_MICRO_BATCH_TOKENS = 320  # suits a CPU's caches


class MethodSettings(Section):
    """One flat table for all methods, so that changing `name` alone runs a baseline."""

    name: str = "fedavg"
    rounds: PositiveInt = 3
    weights: Weighting | None = None
    check_every: PositiveInt = 1
    patience: PositiveInt = 1
    min_delta: NonNegativeFloat = 0.0
    best: Literal["global", "local"] = "global"
    mu: NonNegativeFloat = 0.01
    levels: int = Field(default=5, ge=1, le=20)
    clusters: PositiveInt | None = None
    global_share: float = Field(default=0.4, gt=0, lt=1)
    personal_share: float = Field(default=0.15, gt=0, lt=1)
    min_gain: float = Field(default=0.0, ge=0, lt=1)
    personal_mu: NonNegativeFloat = 0.1
    rho: NonNegativeFloat = 0.05
    adapt_rate: NonNegativeFloat = 0.01
    adapt_steps: PositiveInt = 1
    server_rate: PositiveFloat = 0.01
    trim: float = Field(default=0.2, ge=0, lt=0.5)
    malicious: NonNegativeInt = 0

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in METHODS:
            raise ValueError(f"there is no method {name!r}. {suggestion(name, METHODS)}")
        return name

    @model_validator(mode="after")
    def _has_a_round_for_each_stage(self) -> Self:
        if self.rounds < self._stages:
            raise ValueError(
                f"{self.name} needs a round for each of its {self._stages} stages, and "
                f"method.rounds is {self.rounds}."
            )
        return self

    @property
    def traits(self) -> Method:
        return METHODS[self.name]

    @property
    def global_rounds(self) -> int:
        """The most for the first stage, of a method that trains one global model first."""
        wanted = round(self.global_share * self.rounds) if self._stages > 1 else self.rounds
        return max(1, min(wanted, self.rounds - self._stages + 1))

    @property
    def fits(self) -> int:
        """The most times that a site takes `train.steps`. A warm-up trains one model only."""
        warm_up = self.global_rounds if self._stages > 1 else 0
        return warm_up + (self.rounds - warm_up) * self.traits.fits

    @property
    def personal_rounds(self) -> int:
        """Those that cluster levels must leave to the personal one."""
        spare = self.rounds - self.global_rounds - 1
        return max(1, min(round(self.personal_share * self.rounds), spare))

    @property
    def _stages(self) -> int:
        if self.traits.grows_levels:
            return min(self.levels, 3)
        return 2 if self.traits.staged and not self.traits.votes else 1


class LoraSettings(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32.0
    dropout: float = Field(default=0.0, ge=0, lt=1)
    targets: Annotated[list[Text], CommaSeparated, Field(min_length=1)] = ["all-linear"]
    merge: str = "fedsvd"
    site_ranks: dict[str, PositiveInt] = {}

    @field_validator("merge")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in MERGE_RULES:
            raise ValueError(f"there is no merging rule {name!r}. {suggestion(name, MERGE_RULES)}")
        return name

    @model_validator(mode="after")
    def _sites_fit_the_global_rank(self) -> Self:
        for site, rank in self.site_ranks.items():
            if rank > self.rank:
                raise ValueError(
                    f"site_ranks gives {site} rank {rank}, above lora.rank ({self.rank}), "
                    "the rank of the global adapter. Raise lora.rank."
                )
        return self

    @property
    def rule(self) -> MergeRule:
        return MERGE_RULES[self.merge]


class TrainSettings(Section):
    steps: PositiveInt = 10
    batch_size: PositiveInt = 4
    optimiser: Literal["adamw", "sgd"] = "adamw"
    learning_rate: PositiveFloat = 1e-3
    momentum: float = Field(default=0.0, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat = 1.0
    micro_batch_tokens: PositiveInt | None = Field(
        default=None,
        description="The most tokens in a forward pass, padding included. A 32-pixel image counts "
        "as 1, and one for a pretrained model as 64. Lower it to save memory. Default: 320, 640 "
        "if packed, or [what fits the GPU](gpus.md#memory).",
    )


class SynthesisSettings(Section):
    pool: int = Field(default=2000, ge=1, le=10**7)
    keep_share: float = Field(default=0.2, gt=0, le=1)
    neighbours: int = Field(default=5, ge=1, le=1000)
    selection: Literal["sample", "top"] = "top"
    embedder: Text = "sentence-transformers/all-MiniLM-L6-v2"
    strong_sites_vote: bool = False
    site_scores: bool = True
    profile_share: float = Field(default=0.03, ge=0.001, le=0.5)
    vote_share: float = Field(default=0.25, ge=0.001, le=0.9)
    temperature: PositiveFloat = 1.0
    top_k: PositiveInt = 50
    top_p: float = Field(default=0.9, gt=0, le=1)

    def votes_as(self, role: Role) -> bool:
        return role == "weak" or self.strong_sites_vote
