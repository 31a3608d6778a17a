"""The recipe's [method], [lora], [train] and [synthesis] tables."""

from copy import copy
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    create_model,
    field_validator,
    model_validator,
)

from fedloom.errors import suggestion
from fedloom.methods.base import Method, Weighting
from fedloom.methods.catalog import METHODS, declaration_of
from fedloom.recipe.merge_rules import MERGE_RULES, MergeRule
from fedloom.recipe.own_code import OWN_CODE_KEYS, OpenSection, is_import_path
from fedloom.recipe.sites import Role
from fedloom.recipe.values import CommaSeparated, Section, Text

DEFAULT_MICRO_BATCH_TOKENS = 320  # suits a CPU's caches


class _SharedKeys(OpenSection):
    naming_key = OWN_CODE_KEYS["methods"]

    name: str = "fedavg"
    """[`fedavg`, `fedprox`, `ldes`, `early-stop`, `local`, `central`](explanation/methods.md),
    [`dp-vote`](how-to/synthetic-text.md), [`sdfed`](explanation/methods.md#sdfed), [`femam` and its
    baselines](explanation/methods.md#femam),
    [`evaluate`](how-to/control-training.md#validate-at-other-sites),
    [`statistics`](how-to/tables.md#describe-a-cohort), [`newton`](how-to/tables.md), or
    [`module:Class`](how-to/extend.md#a-method). Default: `newton` for a regression, else
    `fedavg`."""
    rounds: PositiveInt = 3
    """The number of rounds, or the cap for a method that stops by itself. Default:
    [chosen](reference/defaults.md)."""
    weights: Weighting | None = None
    """What a site's update weighs in the average: its training rows, the same as any other, or its
    best validation loss, so that the worst-served site weighs most. Default: `equal` for `ldes`,
    else `size`."""
    check_every: PositiveInt = 1
    """Rounds between validation checks."""
    patience: PositiveInt = 1
    """Checks without a new best before pausing or stopping. Default: without privacy,
    [chosen](reference/defaults.md#untrained-image-networks) for `cnn` and the ResNets, and 3 for
    any other `femam` with `tiers`. Else 1."""
    min_delta: NonNegativeFloat = 0.0
    """A new best must be lower by more than this."""
    plateau: float = Field(default=0.0, ge=0, lt=1)
    """A gain of less than this share of the loss counts as none. Default: 0.02 for
    [`ldes`](explanation/methods.md#ldes), 0.005 for `femam`, else 0."""
    noise_margin: NonNegativeFloat = 0.0
    """A site's noisy check counts against patience only if it is worse than the best by this many
    deviations of the noise. Without noise, `femam` keeps a cluster's level unless it loses this
    many standard errors, and a personal one without a `discount` only if it gains as many. Default:
    5 for a private `ldes` or `femam`, 2 for any other `femam`, else 0."""
    mu: NonNegativeFloat = 0.01
    """The weight of the proximal term, in the methods that have one."""
    options: dict[str, bool | int | float | str] = {}
    """For a method of your own: settings that it does not declare, as in `{ momentum = 0.9 }`."""

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in METHODS and not is_import_path(name):
            raise ValueError(
                f"there is no method {name!r}. {suggestion(name, METHODS)} A method of your own is "
                "named as in my_method:MyMethod."
            )
        return name

    @property
    def traits(self) -> Method:
        return declaration_of(self.name)

    def __getattr__(self, key: str) -> Any:
        """A setting that own code declares reads like any other, with its default."""
        schema = declaration_of(vars(self).get("name", "")).settings
        if key in schema.model_fields:
            return getattr(self.own_settings(schema), key)
        return super().__getattr__(key)  # type: ignore[misc]


def _declared_keys() -> dict[str, Any]:
    """Those of all built-in methods, each described as for the methods that have it."""
    fields = {k: f for method in METHODS.values() for k, f in method.settings.model_fields.items()}
    keys = {}
    for key, field in fields.items():
        users = [f"`{name}`" for name, one in METHODS.items() if key in one.settings.model_fields]
        described, text = copy(field), str(field.description)
        described.description = f"For {', '.join(users)}: {text[0].lower()}{text[1:]}"
        keys[key] = field.annotation, described
    return keys


if TYPE_CHECKING:
    MethodSettings = _SharedKeys
else:
    MethodSettings = create_model(
        "MethodSettings",
        __base__=_SharedKeys,
        __doc__="One flat table for all methods, so that changing `name` alone runs a baseline.",
        **_declared_keys(),
    )


class LoraSettings(Section):
    """The adapter, for a pretrained model."""

    rank: PositiveInt = 16
    """The rank of the global adapter."""
    alpha: PositiveFloat = 32.0
    """The update is scaled by `alpha / rank` at every site."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the adapter's input. It must be 0 in a private job."""
    targets: Annotated[list[Text], CommaSeparated, Field(min_length=1)] = ["all-linear"]
    """Names of linear layers, such as `q_proj,v_proj,lm_head`. `all-linear` is those of the
    language model but its output layer, router and routed experts. Image and audio towers are never
    adapted. For Mamba, Falcon-H1 and Nemotron-H, list layers other than `out_proj`, which PEFT
    refuses."""
    merge: str = "fedsvd"
    """[`average`, `svd`, `frozen-a`, `fedsvd` or `shared-a`](explanation/methods.md#merging-rules).
    Default: `fedsvd`, or `frozen-a` [where the method needs
    it](explanation/methods.md#the-baselines)."""
    site_ranks: dict[str, PositiveInt] = {}
    """Lower ranks for some sites, as in `{ site-0 = 4 }`. They train the global adapter's first
    components. `average` shrinks the others every round, so prefer `svd`."""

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


Augmentation = Literal["shift", "light", "flip", "turn"]


def _harmless(value: Any) -> Any:
    """Those under which left stays left."""
    return ["shift", "light"] * value if isinstance(value, bool) else value


class TrainSettings(Section):
    """A site's own steps."""

    steps: PositiveInt = 10
    """Optimiser steps per site and round; with `passes`, the most. Default:
    [chosen](reference/defaults.md)."""
    epochs: PositiveFloat | None = None
    """In place of `steps`: passes over its rows that a site makes in a round. A private round still
    has `steps`, and each takes `epochs / steps` of the units."""
    passes: PositiveFloat | None = None
    """As `epochs`, but in at most `steps`. Default: [chosen](reference/defaults.md)."""
    batch_size: PositiveInt = 4
    """Rows per step. Default: [chosen](reference/defaults.md)."""
    batch_by_rows: bool = False
    """A site's batch is the square root of its rows, and `batch_size` the most. Default:
    [chosen](reference/defaults.md)."""
    optimiser: Literal["adamw", "rmsprop", "sgd"] = "adamw"
    """What takes the steps. `rmsprop` is `adamw` without momentum. Default:
    [chosen](reference/defaults.md)."""
    learning_rate: PositiveFloat = 1e-3
    """The highest rate. Default: [chosen](reference/defaults.md)."""
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    """How the rate falls to zero over `method.rounds`, or by the end of each stage of a method such
    as `femam`. A job whose rate falls cannot be given more rounds afterwards. Default: `constant`,
    or [chosen](reference/defaults.md#untrained-image-networks)."""
    warmup: float = Field(default=0.0, ge=0, lt=1)
    """The share of the schedule's rounds over which the rate first rises from zero."""
    augment: Annotated[list[Augmentation], BeforeValidator(_harmless), CommaSeparated] = []
    """For `image-classification`: random changes to each image that is trained on. `shift` moves it
    by up to 8% and zooms by up to 10%, `light` scales its brightness by up to 15%, `flip` mirrors
    it, and `turn` also turns it by quarters. `true` means `shift` and `light`. Not with privacy, or
    a head that is trained alone."""
    momentum: float = Field(default=0.0, ge=0, lt=1)
    """For `sgd` only."""
    weight_decay: NonNegativeFloat = 0.0
    """As the optimiser defines it in PyTorch. Default: 0, or 0.01 for a table."""
    clip_norm: PositiveFloat = 1.0
    """The gradient's largest norm."""
    standardise: bool = False
    """For a pretrained classifier: centre and scale the features that its head reads. Default:
    [chosen](reference/defaults.md#classifiers)."""
    head_rounds: int = Field(default=0, ge=0, le=1000)
    """For a pretrained classifier: rounds that fit the head alone, before `method.rounds`. Default:
    [chosen](reference/defaults.md#classifiers)."""
    micro_batch_tokens: PositiveInt | None = None
    """The most tokens in a forward pass, padding included. A 32-pixel image counts as 1, and one
    for a pretrained model as 64. Lower it to save memory. Default: 320, 768 if packed, or [what
    fits the GPU](how-to/gpus.md#memory)."""

    @property
    def passes_a_round(self) -> float | None:
        return self.epochs or self.passes

    @property
    def is_scheduled(self) -> bool:
        return self.schedule != "constant" or self.warmup > 0


class SynthesisSettings(Section):
    """For the method [`dp-vote`](how-to/synthetic-text.md)."""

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
    """[The budget's share](explanation/methods.md#private-synthetic-text) for the counts."""
    vote_share: float = Field(default=0.25, ge=0.001, le=0.9)
    """The budget's share for a strong site's votes and words, if it votes."""
    word_share: float = Field(default=0.0, ge=0, le=0.8)
    """A weak site's share of the budget for [counting
    words](explanation/methods.md#private-synthetic-text), by which the generator is steered. With
    0, as in the paper, none are counted. Default: 0.5."""
    temperature: PositiveFloat = 1.0
    """Divides the logits from which candidates are sampled."""
    top_k: PositiveInt = 50
    """Each token is sampled from at most this many of the likeliest."""
    top_p: float = Field(default=0.9, gt=0, le=1)
    """Each token is sampled from the likeliest ones that make up this probability."""

    def votes_as(self, role: Role) -> bool:
        return role == "weak" or self.strong_sites_vote
