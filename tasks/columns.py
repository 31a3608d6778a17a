"""The columns that a task reads. It imports no torch, since reading a data file needs none."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, Self

from fedloom.errors import InputError
from fedloom.recipe.table import Kind

Row = Mapping[str, Any]  # each cell is text, or an image file's bytes
# Beyond plain cells: a list of labels, the entities in a text, or two responses to one prompt.
Shape = Literal["plain", "label-lists", "entities", "pairs"]
ROW_ID = "__row__"  # a table's content: one number that stands for all of a row's values


@dataclass(frozen=True)
class Columns:
    required: tuple[str, ...]
    optional: tuple[str, ...]
    content: tuple[str, ...]  # what makes two rows the same row
    labels: tuple[str, ...] = ()  # those that together make a row's label
    images: tuple[str, ...] = ()  # those that hold an image file's bytes, and not text
    numbers: tuple[str, ...] = ()  # those whose text must be a number
    targets: tuple[str, ...] = ()  # what is to be predicted, if that is no label
    # The user's own names for some of them. Never the coordinator's, at a real site.
    sources: Mapping[str, str] = field(default_factory=dict, hash=False)
    shape: Shape = "plain"
    kinds: Mapping[str, Kind] = field(default_factory=dict, hash=False)  # of a table's columns
    allows_gaps: bool = False  # in a table's row that is to be predicted from

    @classmethod
    def of(
        cls,
        inputs: Sequence[str],
        targets: Sequence[str] = (),
        *,
        labels: Sequence[str] = (),
        numbers: Sequence[str] = (),
        images: Sequence[str] = (),
    ) -> Self:
        """A prediction is made from `inputs`. Rows may also have `lang` and `group`."""
        required = (*inputs, *targets, *labels)
        taken = Counter(name.strip().lower() for name in required)
        if twice := [name for name, count in taken.items() if count > 1]:
            raise InputError(f"The task names the column {twice[0]!r} twice. Give it one use.")
        optional = tuple(name for name in ("lang", "group") if name not in taken)
        kinds = tuple(labels), tuple(images), tuple(numbers), tuple(targets)
        return cls(required, optional, (*inputs, *targets), *kinds)

    @classmethod
    def labelled(cls, content: str, labels: Sequence[str], is_image: bool = False) -> Self:
        return cls.of([content], labels=labels, images=[content] if is_image else [])

    @classmethod
    def of_table(cls, kinds: Mapping[str, Kind], labels: Sequence[str] = ()) -> Self:
        optional = () if "group" in (name.strip().lower() for name in kinds) else ("group",)
        return cls(tuple(kinds), optional, (ROW_ID,), tuple(labels), kinds=dict(kinds))

    @property
    def is_table(self) -> bool:
        return ROW_ID in self.content

    @cached_property
    def names(self) -> tuple[str, ...]:
        return (*self.required, *self.optional)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(name for name in self.required if name not in (*self.labels, *self.targets))

    def has_plain(self, name: str) -> bool:
        """Whether rows have `lang` or `group` in its usual meaning, and not as a value to learn."""
        others = (*self.labels, *self.numbers, *self.targets, *self.kinds)
        return name in self.names and name not in others

    @property
    def has_one_label(self) -> bool:
        return bool(self.labels) and self.shape == "plain"

    def in_shape(self, shape: Shape) -> Self:
        return replace(self, shape=shape)

    def read_from(self, sources: Mapping[str, str]) -> Self:
        return replace(self, sources=dict(sources))

    def requiring(self, name: str | None) -> Self:
        if name is None or name in self.required:
            return self
        optional = tuple(other for other in self.optional if other != name)
        return replace(self, required=(*self.required, name), optional=optional)
