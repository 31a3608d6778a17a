"""The recipe's [data] and [partition] tables."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from fedloom.kit import Name
from fedloom.recipe.values import Section, Share, Text


class SiteData(Section):
    """What sites are told about data: a name that their own files explain, and never a path."""

    name: Name = "default"
    validation_share: Share = 0.1
    test_share: Share = 0.1
    max_train_rows: PositiveInt | None = None
    shots: PositiveInt | None = None


class DataSettings(SiteData):
    path: Text | None = None
    test_path: Text | None = None
    columns: dict[Text, Text] = {}

    @model_validator(mode="after")
    def _leaves_training_rows(self) -> Self:
        if self.validation_share + (0 if self.test_path else self.test_share) >= 1:
            raise ValueError("validation_share and test_share leave no rows to train on")
        return self


class PartitionSettings(Section):
    kind: Literal[
        "iid",
        "language",
        "column",
        "dirichlet",
        "shards",
        "class-split",
        "quantity",
        "cluster",
        "multi-level",
    ] = "iid"
    sites: PositiveInt = 8
    own_share: Share = 1.0
    column: Text | None = None
    alpha: PositiveFloat = 0.5
    shards_per_site: Annotated[int, Field(ge=1, le=1000)] = 2
    sigma: Annotated[float, Field(ge=0)] = 1.0
    groups: PositiveInt = 5
    labels_per_group: PositiveInt | None = None
    tree: list[PositiveInt] = []
    labels_per_node: list[PositiveInt] = []
    min_share: Share = 0.1

    @field_validator("tree")
    @classmethod
    def _widens(cls, tree: list[int]) -> list[int]:
        if tree != sorted(tree):
            raise ValueError("list the nodes of each tier from the top down, as in [1, 2, 4]")
        return tree

    @model_validator(mode="after")
    def _names_its_column(self) -> Self:
        if self.kind == "column" and self.column is None:
            raise ValueError('kind "column" needs partition.column, the column that names the site')
        return self
