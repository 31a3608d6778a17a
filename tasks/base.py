"""What a task offers to sites and to the coordinator."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fedloom.recipe import Precision
from tasks.columns import Columns, Row

if TYPE_CHECKING:  # reading a data file needs no torch
    import torch

    from fedloom.tensors import Tensors

__all__ = ["Columns", "Example", "LargeModel", "Placement", "Reader", "Row", "Task", "is_coarse"]


@dataclass(frozen=True)
class Placement:
    """What a machine's owner decides, and no recipe can."""

    device: str = "cpu"
    model_folders: Mapping[str, Path] = field(default_factory=dict)  # in place of the hub's copy
    feature_cache: Path | None = None
    # The rest concerns a `LargeModel` only.
    other_devices: tuple[str, ...] = ()  # that share each training step
    precision: Precision = "float32"
    four_bit: bool = False
    gradient_checkpointing: bool | None = None  # None: if the longest row needs it

    @property
    def devices(self) -> tuple[str, ...]:
        return (self.device, *self.other_devices)


class Example(Protocol):
    """One row, ready for the model."""

    @property
    def length(self) -> int:
        """Real tokens, without padding."""

    @property
    def truncated(self) -> bool: ...

    @property
    def language(self) -> str | None: ...


class Reader(Protocol):
    """As much of a task as it takes to measure weights on rows."""

    def encode(self, rows: Sequence[Row]) -> Sequence[Example]:
        """Leaves out the rows whose label is not in the job's set."""

    def dummy_examples(self) -> Sequence[Example]:
        """A few made-up examples of unlike length, for testing the model without any data."""

    def load(self, weights: Tensors, training: bool) -> Tensors:
        """Overwrites every trainable weight, so that nothing of the last turn remains.

        Returns the model's own tensors: if `weights` has levels, those of the current one.
        """

    def losses(self, examples: Sequence[Any]) -> torch.Tensor:
        """One loss per example, each independent of the others."""

    def extra_scores(self, examples: Sequence[Any]) -> dict[str, list[float]]:
        """Per example, the scores in the recipe's `score_names`."""

    def pooled_scores(self, examples: Sequence[Any]) -> dict[str, float]:
        """The scores that are no mean over examples, and so cannot be released with noise."""


class Task(Reader, Protocol):
    """Cheap to create: the base model is loaded on first use, and then only once."""

    def check(self, languages: Collection[str]) -> None:
        """Raises an `InputError` now for whatever would fail at a site later."""

    def initial_weights(self, seed: int) -> Tensors:
        """The trainable weights. An adapter starts so that it changes no prediction."""

    def parameter_count(self) -> int: ...

    def last_layer(self, weights: Tensors) -> list[str]:
        """The names of the weights that, set to zero, make a level add nothing."""

    @property
    def network(self) -> torch.nn.Module:
        """The module that holds the tensors which `load` returns."""

    def export(self, weights: Tensors, folder: Path) -> None: ...


class LargeModel(Task):
    """A task whose model may fill a GPU, and which heeds all of its `Placement`."""

    @property
    @abstractmethod
    def device(self) -> str: ...

    @abstractmethod
    def is_coarse(self) -> bool:
        """Whether it computes in bfloat16, in which padding shows in a row's third digit."""

    @abstractmethod
    def longest_example(self) -> Example:
        """Made up, so that no real row needs more memory."""

    @abstractmethod
    def save_memory(self) -> bool:
        """Trades time for memory from now on. False if it cannot, or may not."""


def is_coarse(reader: Reader) -> bool:
    return isinstance(reader, LargeModel) and reader.is_coarse()
