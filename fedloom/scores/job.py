"""Which scores a job has: from its recipe while it runs, and from its summary afterwards."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from operator import call
from typing import Any

from pydantic import TypeAdapter

from fedloom.errors import InputError, first_line
from fedloom.recipe import SiteRecipe
from fedloom.recipe.evaluation import asked_scores
from fedloom.scores import ACCURACY, BUILT_IN, COMMONEST, LOSS, SUM, TOP_SHARE, Mean, Ratio, Score
from fedloom.scores.by_label import brier
from fedloom.scores.clinical import BRIER, COUNTS, ByLabel, by_label
from fedloom.scores.histogram import Histogram

_DEFINITIONS = "score_definitions"  # the key in summary.json
_POOLINGS = {"mean": Mean, "ratio": Ratio, "histogram": Histogram, "by-label": ByLabel}
_adapter = cache(TypeAdapter)  # slow to build, and a study reads every job's scores after each cell


@dataclass(frozen=True)
class JobScores:
    listed: Sequence[Score]  # the main one first

    def __getitem__(self, name: str) -> Score:
        """A site may send a figure that nothing defines, and that must not end the job."""
        known = BUILT_IN | {score.name: score for score in self.listed}
        return known.get(name) or Mean(name=name, better="higher")

    @property
    def main(self) -> Score:
        """The one that headlines and verdicts go by."""
        return self.listed[0]

    @property
    def loss(self) -> Score:
        return self[LOSS.name]

    def in_order(self, names: Iterable[str]) -> list[str]:
        """Each name once: the main score's, the loss's, and then the others as they came."""
        leading = [*(score.name for score in self.listed[:1]), LOSS.name]
        return sorted(dict.fromkeys(names), key=lambda name: [*leading, name].index(name))


def scores_of(recipe: SiteRecipe) -> JobScores:
    """For a running job, whose own code is loaded."""
    return _with_loss(recipe, *asked_scores(recipe))


def recorded_scores(summary: Mapping[str, Any], recipe: SiteRecipe | None = None) -> JobScores:
    """Of a job, or without a `recipe` of a study. Imports no code of one's own."""
    try:
        if _DEFINITIONS in summary:
            return JobScores([_from_definition(**entry) for entry in summary[_DEFINITIONS]])
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"Cannot read {_DEFINITIONS} in summary.json: {first_line(error)}. If a later Fedloom "
            "wrote it, upgrade this one."
        ) from error
    # An earlier release wrote it, whose scores were all built in, and own tasks all classifiers.
    if recipe is None:
        return JobScores([BUILT_IN[name] for name in summary["scores"] if name in BUILT_IN])
    return _with_loss(recipe, [ACCURACY], []) if recipe.task.is_own else scores_of(recipe)


def definitions(scores: Iterable[Score]) -> dict[str, Any]:
    """What a summary holds for `recorded_scores`."""
    return {_DEFINITIONS: list(map(_definition, scores))}


def guess_for(score: Score) -> Score | None:
    """What always giving one label scores, for the one score of which sites report that."""
    return COMMONEST if score.is_like(ACCURACY) else None


def guess_of(scores: JobScores, recipe: SiteRecipe) -> Score | None:
    """Set for a classifier. A method with scores of its own scores one only as a yardstick."""
    return None if recipe.method.traits.scores else guess_for(scores.main)


def names_in(reply: Mapping[str, Any]) -> list[str]:
    """The scores in a site's reply, without the figures that only help to judge them."""
    names = dict.fromkeys([*reply["means"], *reply.get("sums", ())])
    return [
        n for n in names if n not in (COMMONEST.name, TOP_SHARE, COUNTS) and not n.startswith(SUM)
    ]


def row_values(
    task: Any, scores: Sequence[Score], examples: Sequence[Any], attempt: Callable[..., Any] = call
) -> dict[str, Any]:
    """Each score's column, but for the loss. An `attempt` may give None in place of an error."""
    values = attempt(task.extra_scores, examples) or {}
    own = [score for score in scores if score.of]
    clinical = [s for s in scores if not s.of and (isinstance(s, ByLabel) or s.name == BRIER)]
    clinical *= task.recipe.task.traits.classifies
    if clinical and (verdicts := attempt(task.verdicts, examples)) is not None:
        values |= {COUNTS: verdicts} if by_label(clinical) else {}
        values |= {s.name: brier(verdicts, s.ceiling > 1) for s in clinical if s.name == BRIER}
    if own and (pairs := attempt(task.predictions, examples)):
        values |= {score.name: attempt(_column, score, pairs) for score in own}
    return values


def require_positive(scores: Sequence[Score], values: Mapping[str, Any]) -> None:
    """For a private job, which would count every negative value as zero."""
    for score in scores:
        if isinstance(score, Mean) and score.of and min(values[score.name]) < 0:
            raise InputError(
                f"The score {score} is negative on a made-up row, and [privacy] holds a row's "
                "value between 0 and the bound. Turn its sign round, or add a constant."
            )


def _column(score: Score, pairs: Sequence[tuple[Any, Any]]) -> list[Any]:
    assert score.of is not None
    try:
        return [score.checked(score.of(*pair)) for pair in pairs]
    except Exception as error:  # it is the user's code, and may raise anything
        given = " and ".join(type(part).__name__ for part in pairs[0])
        raise InputError(
            f"The score {score} failed on a prediction and target ({given}): "
            f"{type(error).__name__}: {first_line(error)}. For a {type(score).__name__}, "
            f"{first_line(Exception(type(score).__doc__))}"
        ) from error


def _with_loss(recipe: SiteRecipe, of_task: Sequence[Score], added: Sequence[Score]) -> JobScores:
    loss = replace(LOSS, bound=recipe.privacy.max_loss) if recipe.privacy else LOSS
    listed = [*of_task[:1], loss, *of_task[1:], *added]
    return JobScores(sorted(listed, key=lambda score: score.name != recipe.eval.main_score))


def _definition(score: Score) -> dict[str, Any]:
    pooling, kind = next(item for item in _POOLINGS.items() if isinstance(score, item[1]))
    values = {one.name: getattr(score, one.name) for one in fields(kind) if one.name != "of"}
    return values | {"pooling": pooling}


def _from_definition(pooling: str, **values: Any) -> Score:
    score: Score = _adapter(_POOLINGS[pooling]).validate_python(values)
    return score
