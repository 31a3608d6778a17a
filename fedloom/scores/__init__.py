"""A score as a value: which direction is better, how it pools, its bound, and how it is shown.

A site turns its rows into sums, and only sums travel. So one mechanism pools and noises every
score, and whoever reads a job's folder needs the definition but not the code in `of`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal

# A key of a reply's `means`: of the test rows, the share that gets the label which is given most.
TOP_SHARE = "top_share"
# Before a noised mean's name, the noisy sum that it was read from; before UNITS, the noisy count.
# Unlike the means, these are not held to a range, so those of many sites add up without bias.
# In `deviations`, before the name of a score in `sums`: the noise in each of those.
SUM = "sum/"
# A key of `errors`: how many independent units they rest on. Absent: as many as there are rows.
UNITS = "units"


@dataclass(frozen=True, kw_only=True)
class Score:
    name: str
    better: Literal["higher", "lower"]
    # From one row's prediction and target, and nothing else. None: the task works it out itself.
    of: Callable[[Any, Any], Any] | None = field(default=None, compare=False, repr=False)
    bound: float | None = None  # under privacy, a row's values are held between 0 and this
    percent: bool = False  # a share between 0 and 1, which is shown as a percentage
    title: str = ""
    meaning: str = ""

    # The greatest squared norm of what one unit adds to a private job's noisy sum.
    squared_norm: ClassVar[int] = 1

    def __post_init__(self) -> None:
        if self.better not in ("higher", "lower"):
            raise ValueError(f'better must be "higher" or "lower", not {self.better!r}')
        if self.bound is not None and not 0 < self.bound < math.inf:
            raise ValueError(f"bound must be a positive number, not {self.bound!r}")
        object.__setattr__(self, "title", self.title or self.name)

    def __str__(self) -> str:
        return self.name

    @property
    def sign(self) -> int:
        return 1 if self.better == "higher" else -1

    @property
    def ceiling(self) -> float:
        return self.bound or 1.0

    @property
    def description(self) -> str:
        return f"{self.meaning} {self.better.capitalize()} is better.".lstrip()

    def is_like(self, other: "Score") -> bool:
        """Whether their figures can be compared, as far as definitions without code can tell."""
        return replace(other, bound=self.bound, title=self.title, meaning=self.meaning) == self

    def shown(self, value: float, rough: bool = False) -> str:
        return f"{value:.{1 - rough}%}" if self.percent else f"{value:.{3 - rough}f}"

    def amount(self, difference: float) -> str:
        """The size of a difference, as people say it."""
        size = abs(difference)
        return f"{100 * size:.1f} points" if self.percent else f"{size:.3f}"

    def checked(self, given: Any) -> Any:
        """What `of` has given for a row, as plain numbers. Raises if it has another shape."""
        if not math.isfinite(number := float(given)):
            raise ValueError(f"{number} is not a finite number")
        return number


@dataclass(frozen=True, kw_only=True)
class Mean(Score):
    """`of` gives a number for each row."""


@dataclass(frozen=True, kw_only=True)
class Ratio(Score):
    """`of` gives a row's numerator and denominator, and the score is the ratio of their sums."""

    size: ClassVar[int] = 2
    squared_norm: ClassVar[int] = 2

    def checked(self, given: Any) -> tuple[float, float]:
        top, bottom = map(super().checked, given)
        if min(top, bottom) < 0:
            raise ValueError("the parts of a ratio cannot be negative")
        return top, bottom

    def sums(self, values: Sequence[tuple[float, float]]) -> list[float]:
        return [math.fsum(column) for column in zip(*values, strict=True)]

    def bounded(self, values: Sequence[tuple[float, float]]) -> list[float]:
        """One unit's rows, each between 0 and 1. A row that is too large keeps its own ratio."""
        return self.sums([(a / (most := max(a, b, self.ceiling)), b / most) for a, b in values])

    def figure(self, sums: Sequence[float]) -> float | None:
        return max(sums[0], 0) / sums[1] if sums[1] > 0 else None


def _built_in(name: str, title: str, meaning: str, percent: bool = False) -> Mean:
    return Mean(name=name, better="higher", bound=1, percent=percent, title=title, meaning=meaning)


def _unwanted(name: str, title: str, meaning: str, percent: bool = False) -> Mean:
    return replace(_built_in(name, title, meaning, percent), better="lower")


# Its bound is the recipe's privacy.max_loss.
LOSS = Mean(
    name="loss",
    better="lower",
    title="Test loss",
    meaning="The loss that training lowers, averaged over rows.",
)
ACCURACY = _built_in("accuracy", "Accuracy", "The share of rows that got their own label.", True)
# Sent once a job, and never by language. A site of an earlier release does not send it.
COMMONEST = _built_in(
    "commonest_accuracy", "Commonest label", "Of always giving a site's commonest label.", True
)
# Each site's own figure, over the labels that it holds. It is not released under privacy.
MACRO_F1 = _built_in("macro_f1", "Macro-F1", "The mean of each label's F1.", True)
REWARD_ACCURACY = _built_in(
    "reward_accuracy",
    "Reward accuracy",
    "The share of pairs in which the job has favoured the chosen response. A tie counts half.",
    True,
)
# Those that eval.metrics can name.
OF_RESPONSES = (
    _built_in("exact_match", "Exact match", "The share of responses that are the reference.", True),
    _built_in("rouge1", "ROUGE-1", "Words shared with the reference, as F1."),
    _built_in("rougeL", "ROUGE-L", "The longest common word sequence, as F1."),
    _built_in("bertscore", "BERTScore", "Likeness in meaning to the reference, as F1."),
)
# Of a whole set of synthetic texts, and never sent.
OF_SYNTHETIC_TEXT = (
    ACCURACY,
    MACRO_F1,
    _built_in("mauve", "MAUVE", "1 for text that cannot be told from real text."),
    _built_in("entity_f1", "Entity F1", "How well the texts teach a tagger the real entities."),
    _unwanted("code_distance", "Code distance", "0 if the codes have the shares of the real rows."),
    _unwanted("copied", "Copied", "Texts that equal a training row.", True),
    _unwanted("partly_copied", "Partly copied", "Texts with eight words in a row from one.", True),
)
BUILT_IN = {score.name: score for score in (LOSS, ACCURACY, COMMONEST, MACRO_F1, *OF_RESPONSES)}
