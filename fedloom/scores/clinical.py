"""The scores by which a clinical team judges a classifier. by_label.py works them out."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

from fedloom.scores import MACRO_F1, Mean, Ratio, Score

if TYPE_CHECKING:
    from fedloom.recipe import TaskSettings

COUNTS = "by_label"  # the key, among a reply's sums, of the one table that they are all read from
BRIER = "brier"


@dataclass(frozen=True, kw_only=True)
class ByLabel(Score):
    """Each label against the rest, and the mean over the labels that the rows have."""

    labels: int
    positive: int | None = None  # of two labels, the one that stands for both
    exclusive: bool = True  # whether a row has exactly one label

    squared_norm: ClassVar[int] = 0  # their table counts once


_SCORES: dict[str, tuple[Literal["higher", "lower"], bool, str, str]] = {
    "auroc": ("higher", False, "AUROC", "The chance that a row with a label outranks one without."),
    "auprc": ("higher", False, "AUPRC", "Precision, averaged over all thresholds."),
    "sensitivity": ("higher", True, "Sensitivity", "Of rows with a label, the share that get it."),
    "specificity": ("higher", True, "Specificity", "Of rows without it, the share that do not."),
    "calibration_error": (
        "lower",
        False,
        "Calibration error",
        "How far a probability is, on average, from the share of such rows that have the label.",
    ),
    MACRO_F1.name: ("higher", True, MACRO_F1.title, MACRO_F1.meaning),
}
CLINICAL = (*_SCORES, BRIER)


def _f1(name: str, title: str, meaning: str) -> Ratio:
    """A row gives twice its hits, and its true and predicted ones together."""
    return Ratio(name=name, better="higher", bound=4, percent=True, title=title, meaning=meaning)


MICRO_F1 = _f1("micro_f1", "Micro-F1", "F1 over all of the rows' labels together.")
ENTITY_F1 = _f1("entity_f1", "Entity F1", "F1 of the entities, whose ends and type must be right.")


def clinical_scores(task: "TaskSettings") -> list[Score]:
    count, exclusive = len(task.labels), not task.multi_label
    found: list[Score] = [
        ByLabel(
            name=name,
            better=better,
            bound=1,
            percent=percent,
            title=title,
            meaning=meaning,
            labels=count,
            positive=task.positive_number,
            exclusive=exclusive,
        )
        for name, (better, percent, title, meaning) in _SCORES.items()
    ]
    meaning, bound = "The squared error of the probabilities.", 2 if exclusive and count > 2 else 1
    found.insert(2, Mean(name=BRIER, better="lower", bound=bound, title="Brier", meaning=meaning))
    return found


def by_label(scores: Iterable[Score]) -> list[ByLabel]:
    return [score for score in scores if isinstance(score, ByLabel)]


def squared_norm(scores: Iterable[Score]) -> int:
    """Of what one unit adds to the noisy sum of all these."""
    scores = list(scores)
    return sum(score.squared_norm for score in scores) + bool(by_label(scores))
