"""The recipe's [data] and [partition] tables."""

from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from fedloom.kit import Name
from fedloom.recipe.values import Section, Share, Text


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
