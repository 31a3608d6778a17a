"""The stopping rule that LDES applies at each site and global early stopping to their mean."""

from dataclasses import dataclass, replace
from typing import Self

from fedloom.recipe import SiteRecipe


@dataclass(frozen=True)
class Patience:
    limit: int = 1
    min_delta: float = 0.0
    best_loss: float | None = None
    best_round: int | None = None
    bad_checks: int = 0

    @classmethod
    def of(cls, recipe: SiteRecipe) -> Self:
        return cls(recipe.method.patience, recipe.method.min_delta)

    def after(self, loss: float, checked_round: int) -> Self:
        # Strictly better: if ties counted, a constant loss would never pause.
        if self.best_loss is None or loss < self.best_loss - self.min_delta:
            return replace(self, best_loss=loss, best_round=checked_round, bad_checks=0)
        return replace(self, bad_checks=self.bad_checks + 1)

    @property
    def exhausted(self) -> bool:
        return self.bad_checks >= self.limit
