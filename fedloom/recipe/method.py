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

from fedloom.errors import suggestion
from fedloom.recipe.catalog import MERGE_RULES, METHODS, MergeRule, Method, Weighting, method_traits
from fedloom.recipe.own_code import is_import_path
from fedloom.recipe.sites import Role
from fedloom.recipe.values import CommaSeparated, Section, Text

DEFAULT_MICRO_BATCH_TOKENS = 320  # suits a CPU's caches


class MethodSettings(Section):
    """One flat table for all methods, so that changing `name` alone runs a baseline."""

    name: str = "fedavg"
    """[`fedavg`, `fedprox`, `ldes`, `early-stop`, `local`, `central`](methods.md),
    [`dp-vote`](synthetic-text.md), [`sdfed`](prompts.md), [`femam` and its
    baselines](personalised.md), or [`module:Class`](api.md#a-method-of-your-own)."""
    rounds: PositiveInt = 3
    """The number of rounds, or the cap for a method that stops by itself."""
    weights: Weighting | None = None
    """[What a site's update weighs](methods.md#weights) in the average. Default: `equal` for
    `ldes`, else `size`."""
    check_every: PositiveInt = 1
    """Rounds between validation checks."""
    patience: PositiveInt = 1
    """Checks without a new best before pausing or stopping."""
    min_delta: NonNegativeFloat = 0.0
    """A new best must be lower by more than this."""
    best: Literal["global", "local"] = "global"
    """For `ldes`: whether the global adapter of its best check stands in for a paused site, or its
    own best upload."""
    mu: NonNegativeFloat = 0.01
    """For `fedprox`, `femam` and `fesem`: the weight of the proximal term."""
    levels: int = Field(default=5, ge=1, le=20)
    """For `femam`: the global, the cluster and the personal levels together."""
    clusters: PositiveInt | None = None
    """For `femam`, `fesem` and `fedcam`: the number of clusters. Default: as the updates show."""
    global_share: float = Field(default=0.4, gt=0, lt=1)
    """For `femam`, `fedavg-tune` and `fedcam`: the share of the rounds for the first global
    model."""
    personal_share: float = Field(default=0.15, gt=0, lt=1)
    """For `femam`: the share of the rounds that is kept for the personal level."""
    min_gain: float = Field(default=0.0, ge=0, lt=1)
    """For `femam`: the share of a site's validation loss that a level must save to be kept."""
    personal_mu: NonNegativeFloat = 0.1
    """For `ditto`: how strongly a site's own model is held to the global one."""
    rho: NonNegativeFloat = 0.05
    """For `fedsam`: the length of the move uphill before each gradient."""
    adapt_rate: NonNegativeFloat = 0.01
    """For `per-fedavg`: the rate of the adapting SGD step."""
    adapt_steps: PositiveInt = 1
    """For `per-fedavg`: such steps on the final model."""
    server_rate: PositiveFloat = 0.01
    """For `fedadam` and `fedyogi`: the coordinator's learning rate."""
    trim: float = Field(default=0.2, ge=0, lt=0.5)
    """For `fedtrimmedavg`: the share that is cut at each end."""
    malicious: NonNegativeInt = 0
    """For `krum`: the number of sites that may be malicious."""
    options: dict[str, bool | int | float | str] = {}
    """For a method of your own: its settings, as in `{ momentum = 0.9 }`."""

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in METHODS and not is_import_path(name):
            raise ValueError(
                f"there is no method {name!r}. {suggestion(name, METHODS)} A method of your own is "
                "named as in my_method:MyMethod."
            )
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
        return method_traits(self.name)

    @property
    def is_own(self) -> bool:
        return self.name not in METHODS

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
    """The adapter, for a pretrained model."""

    rank: PositiveInt = 16
    """The rank of the global adapter."""
    alpha: PositiveFloat = 32.0
    """The update is scaled by `alpha / rank` at every site."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the adapter's input. It must be 0 in a private job."""
    targets: Annotated[list[Text], CommaSeparated, Field(min_length=1)] = ["all-linear"]
    """Names of linear layers, such as `q_proj,v_proj,lm_head`. `all-linear` is [those of the
    language model](models.md#what-is-adapted)."""
    merge: str = "fedsvd"
    """[`average`, `svd`, `frozen-a`, `fedsvd` or `shared-a`](methods.md#merging-rules). Default:
    `fedsvd`, or `frozen-a` [where the method needs it](personalised.md#baselines)."""
    site_ranks: dict[str, PositiveInt] = {}
    """Lower ranks for some sites, as in `{ site-0 = 4 }`."""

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
    """A site's own steps."""

    steps: PositiveInt = 10
    """Optimiser steps per site and round."""
    batch_size: PositiveInt = 4
    """Rows per step."""
    optimiser: Literal["adamw", "sgd"] = "adamw"
    """What takes the steps."""
    learning_rate: PositiveFloat = 1e-3
    """The same at every step."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """For `sgd` only."""
    weight_decay: NonNegativeFloat = 0.0
    """As the optimiser defines it in PyTorch."""
    clip_norm: PositiveFloat = 1.0
    """The gradient's largest norm."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in a forward pass, padding included. A 32-pixel image counts as 1, and one
    for a pretrained model as 64. Lower it to save memory. Default: 320, 768 if packed, or [what
    fits the GPU](gpus.md#memory)."""


class SynthesisSettings(Section):
    """For the method [`dp-vote`](synthetic-text.md)."""

    pool: int = Field(default=2000, ge=1, le=10**7)
    """The number of candidates."""
    keep_share: float = Field(default=0.2, gt=0, le=1)
    """The result's size, as a share of the pool."""
    neighbours: int = Field(default=5, ge=1, le=1000)
    """K, the votes of each row."""
    selection: Literal["sample", "top"] = "top"
    """Take the `top` candidates by votes, or `sample` in proportion to the votes, as the paper
    does."""
    embedder: Text = "sentence-transformers/all-MiniLM-L6-v2"
    """A sentence-transformers model: a hub name or a folder."""
    strong_sites_vote: bool = False
    """Whether the sites that train also vote."""
    site_scores: bool = True
    """Whether each site scores the result on its test rows."""
    profile_share: float = Field(default=0.03, ge=0.001, le=0.5)
    """[The budget's share](synthetic-text.md#privacy) for the counts."""
    vote_share: float = Field(default=0.25, ge=0.001, le=0.9)
    """The budget's share for the votes of a strong site."""
    temperature: PositiveFloat = 1.0
    """Divides the logits from which candidates are sampled."""
    top_k: PositiveInt = 50
    """Each token is sampled from at most this many of the likeliest."""
    top_p: float = Field(default=0.9, gt=0, le=1)
    """Each token is sampled from the likeliest ones that make up this probability."""

    def votes_as(self, role: Role) -> bool:
        return role == "weak" or self.strong_sites_vote
