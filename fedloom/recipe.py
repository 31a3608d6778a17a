"""The recipe: every setting of a job, validated before anything starts."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from fedloom.catalog import MERGE_RULES, METHODS, MergeRule, Method, Weighting
from fedloom.errors import suggestion
from fedloom.kit import Name

Text = Annotated[str, Field(min_length=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Metric = Literal["rouge1", "rougeL", "bertscore"]


def _as_list(value: Any) -> Any:
    """Lets `--set key=a,b` stand for a list, which would otherwise need shell quoting."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Delta = Annotated[float, Field(ge=1e-30, le=0.01)]
PublicSplits = Annotated[list[Literal["validation", "test"]], BeforeValidator(_as_list)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)


class PromptTemplate(Section):
    """The text before the response, for a model that has no chat template."""

    without_input: str
    with_input: str

    @model_validator(mode="after")
    def _has_its_slots(self) -> Self:
        if "{instruction}" not in self.without_input:
            raise ValueError("without_input must contain {instruction}")
        if "{instruction}" not in self.with_input or "{input}" not in self.with_input:
            raise ValueError("with_input must contain {instruction} and {input}")
        return self


class TaskSettings(Section):
    kind: Literal["instruction"] = "instruction"
    model: Text
    revision: Text | None = None
    max_tokens: int = Field(default=512, ge=8)
    templates: dict[str, PromptTemplate] = {}


class SiteData(Section):
    """What sites are told about data: a name that their own files explain, and never a path."""

    name: Name = "default"
    validation_share: Share = 0.1
    test_share: Share = 0.1
    max_train_rows: PositiveInt | None = None


class DataSettings(SiteData):
    path: Text | None = None
    test_path: Text | None = None

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.validation_share + (0 if self.test_path else self.test_share) >= 1:
            raise ValueError("validation_share and test_share leave no rows to train on")
        return self


class PartitionSettings(Section):
    kind: Literal["iid", "language", "column"] = "iid"
    sites: PositiveInt = 8
    own_share: Share = 1.0
    column: Text | None = None

    @model_validator(mode="after")
    def _names_its_column(self) -> Self:
        if self.kind == "column" and self.column is None:
            raise ValueError('kind "column" needs partition.column, the column that names the site')
        return self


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

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in METHODS:
            raise ValueError(f"there is no method {name!r}. {suggestion(name, METHODS)}")
        return name

    @property
    def traits(self) -> Method:
        return METHODS[self.name]


class LoraSettings(Section):
    rank: PositiveInt = 16
    alpha: PositiveFloat = 32.0
    dropout: float = Field(default=0.0, ge=0, lt=1)
    targets: Annotated[list[Text], BeforeValidator(_as_list), Field(min_length=1)] = ["all-linear"]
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
    learning_rate: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    clip_norm: PositiveFloat = 1.0
    micro_batch_tokens: PositiveInt = 320


class EvalSettings(Section):
    max_rows: PositiveInt = 64
    test_rows: PositiveInt = 512
    metrics: Annotated[list[Metric], BeforeValidator(_as_list)] = []
    max_new_tokens: PositiveInt = 64
    bertscore_model: Text = "FacebookAI/xlm-roberta-base"
    bertscore_layer: PositiveInt = 9


class PrivacySettings(Section):
    epsilon: float = Field(ge=0.01, le=1000)
    delta: Delta = 1e-5
    unit: Text | None = None
    sample_rate: float | None = Field(default=None, ge=1e-6, le=1)
    # Bounded, since far outside this range a norm under- or overflows in float32.
    clip_norm: float = Field(default=1.0, ge=1e-6, le=1e6)
    max_loss: float = Field(default=10.0, ge=1e-3, le=1e3)
    statistics_share: float = Field(default=0.25, ge=0.001, le=0.9)


class FederationSettings(Section):
    deadline_seconds: float = Field(default=3600.0, gt=0, le=30 * 24 * 3600)
    quorum: float = Field(default=1.0, gt=0, le=1)
    rejoin_seconds: NonNegativeFloat = 120.0
    sites: Annotated[list[Name], BeforeValidator(_as_list)] = []


class SimulationSettings(Section):
    site_root: Text | None = None
    workers: PositiveInt | None = None
    threads: PositiveInt | None = None
    ray_address: Text = "local"
    # These stand in for the privacy terms in a real site's own file.
    epsilon_cap: PositiveFloat | None = None
    delta: Delta | None = None
    declared_size: PositiveInt | None = None
    public_splits: PublicSplits = []
    split_key: int = 0


class SiteRecipe(Section):
    """The part of a recipe that sites are sent."""

    seed: int = 0
    task: TaskSettings
    data: SiteData = SiteData()
    method: MethodSettings = MethodSettings()
    lora: LoraSettings = LoraSettings()
    train: TrainSettings = TrainSettings()
    eval: EvalSettings = EvalSettings()
    privacy: PrivacySettings | None = None

    @model_validator(mode="after")
    def _rule_suits_method(self) -> Self:
        if self.lora.rule.private_b and self.method.traits.returns_to_best_global:
            raise ValueError(
                f'lora.merge = "{self.lora.merge}" cannot be used with method.name = '
                f'"{self.method.name}": the method returns to its best global adapter, and with '
                "a private B there is none. Choose another rule, or fedavg or fedprox."
            )
        return self

    @model_validator(mode="after")
    def _suits_privacy(self) -> Self:
        if self.privacy is None:
            return self
        if self.method.traits.pools_rows:
            raise ValueError(
                f'method.name = "{self.method.name}" cannot be private: it takes the rows out of '
                "their sites, past their ledgers. For a pooled baseline, use fedavg with "
                "partition.sites = 1."
            )
        if self.data.max_train_rows:
            raise ValueError(
                "data.max_train_rows cannot be used with [privacy]: one row could displace "
                "another. Remove it, and lower privacy.sample_rate to train on fewer rows."
            )
        if self.lora.dropout:
            raise ValueError("lora.dropout must be 0 with [privacy]: DP-SGD runs without dropout.")
        return self


class Recipe(SiteRecipe):
    data: DataSettings = DataSettings()
    partition: PartitionSettings = PartitionSettings()
    federation: FederationSettings = FederationSettings()
    simulation: SimulationSettings = SimulationSettings()
    versions: dict[str, str] = {}  # a record in an output folder's copy; never acted on

    def for_sites(self) -> SiteRecipe:
        parts = {name: getattr(self, name) for name in SiteRecipe.model_fields}
        data = SiteData(**self.data.model_dump(include=set(SiteData.model_fields)))
        return SiteRecipe.model_validate(parts | {"data": data})

    def without_simulation(self) -> "Recipe":
        """For a real federation, where the sites hold the rows."""
        return Recipe(**self.for_sites().model_dump(), federation=self.federation)

    def at_revision(self, revision: str | None) -> Self:
        task = self.task.model_copy(update={"revision": revision})
        return self.model_copy(update={"task": task})
