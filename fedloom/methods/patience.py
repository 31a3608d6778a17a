"""The stopping rule that LDES applies at each site and global early stopping to their mean."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from fedloom.messages import Report
    from fedloom.recipe import SiteRecipe

# Where all rounds gain little, as at a low learning rate, a gain is measured against theirs.
_OF_GAIN_SO_FAR = 0.1
# In deviations of one check. A difference of two has a larger one, and the lowest was lucky.
NOISE_MARGIN = 5.0


def watched(recipe: "SiteRecipe") -> Callable[["Report"], float | None]:
    """What a check is judged by, with the sign under which lower is better."""
    from fedloom.scores.job import scores_of  # it needs the recipe, which needs this module

    if not (name := recipe.eval.keep_best):
        return attrgetter("validation_loss")
    sign = scores_of(recipe)[name].sign
    return lambda one: None if one.validation_score is None else -sign * one.validation_score


@dataclass(frozen=True)
class Patience:
    limit: int = 1
    min_delta: float = 0.0
    best_loss: float | None = None
    best_round: int | None = None
    bad_checks: int = 0
    plateau: float = 0.0  # the share of the loss that a gain must be, to count
    first_loss: float | None = None
    counted_loss: float | None = None  # at the last gain that counted, so that small ones add up

    @classmethod
    def of(cls, recipe: "SiteRecipe") -> Self:
        method = recipe.method
        return cls(method.patience, method.min_delta, plateau=method.plateau)

    def after(self, loss: float, checked_round: int, doubt: float = 0.0) -> Self:
        """A noisy check has the benefit of the `doubt`: the true loss may be that much lower."""
        if self.best_loss is None:
            first = replace(self, first_loss=loss, counted_loss=loss)
            return replace(first, best_loss=loss, best_round=checked_round, bad_checks=0)
        hoped, later = loss - doubt, replace(self, bad_checks=self.bad_checks + 1)
        # Strictly better: if ties counted, a constant loss would never pause.
        if hoped >= self.best_loss - self.min_delta:
            return later
        later = replace(later, best_loss=min(loss, self.best_loss), best_round=checked_round)
        if not self._counts(hoped):
            return later
        return replace(later, bad_checks=0, counted_loss=later.best_loss)

    @property
    def exhausted(self) -> bool:
        return self.bad_checks >= self.limit

    def _counts(self, loss: float) -> bool:
        if not self.plateau or self.first_loss is None or self.counted_loss is None:
            return True
        so_far = self.first_loss - self.counted_loss
        least = min(self.plateau * abs(self.counted_loss), _OF_GAIN_SO_FAR * so_far)
        return loss < self.counted_loss - least
