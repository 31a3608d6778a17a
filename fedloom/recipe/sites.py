"""The recipe's [privacy], [federation] and [simulation] tables."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from fedloom.kit import Name
from fedloom.recipe.hardware import Hardware, Precision
from fedloom.recipe.values import CommaSeparated, Section, Share, Text

Delta = Annotated[float, Field(ge=1e-30, le=0.01)]
PublicSplits = Annotated[list[Literal["validation", "test"]], CommaSeparated]
Role = Literal["strong", "weak"]  # a weak site trains nothing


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
    wire: Literal["float32", "bfloat16"] = Field(
        default="float32", description="How trained weights [travel](gpus.md#bfloat16-on-the-wire)."
    )
    rejoin_seconds: NonNegativeFloat = 120.0
    sites: Annotated[list[Name], CommaSeparated] = []


class SimulationSettings(Section):
    site_root: Text | None = None
    feature_cache: Text | None = None
    workers: PositiveInt | None = None
    threads: PositiveInt | None = None
    device: Literal["auto", "cpu", "cuda"] = Field(
        default="auto",
        description="`auto` shares [the GPUs](gpus.md#simulation-and-studies) among the workers, "
        "if there are any.",
    )
    precision: Precision = Field(
        default="auto", description="Of a language model's [frozen weights](gpus.md#precision)."
    )
    four_bit: bool = Field(
        default=False, description="Holds those weights [in 4 bits](gpus.md#4-bit-weights)."
    )
    gradient_checkpointing: bool | None = Field(
        default=None,
        description="Trades time for [memory](gpus.md#memory). Default: where it is needed.",
    )
    ray_address: Text = "local"
    strong_share: Share = 0.25
    # These stand in for the privacy terms in a real site's own file.
    epsilon_cap: PositiveFloat | None = None
    delta: Delta | None = None
    declared_size: PositiveInt | None = None
    public_splits: PublicSplits = []
    split_key: int = 0

    @property
    def hardware(self) -> Hardware:
        """What a real site says in its own file."""
        return Hardware(**self.model_dump(include=set(Hardware.model_fields)))
