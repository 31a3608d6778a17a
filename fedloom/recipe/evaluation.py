"""The recipe's [eval] table."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import PositiveInt

from fedloom.recipe.values import CommaSeparated, Section, Text
from fedloom.scores import ACCURACY, BUILT_IN, Score

if TYPE_CHECKING:
    from fedloom.recipe import SiteRecipe

Metric = Literal["rouge1", "rougeL", "bertscore"]


class EvalSettings(Section):
    """Checks and scores."""

    max_rows: PositiveInt = 64
    """Validation rows per site and check, the same ones each time."""
    test_rows: PositiveInt = 512
    """Test rows per site, the same ones before and after."""
    subgroup: Text | None = None
    """A column by whose values [test scores are divided](studies.md#subgroups), besides `lang`."""
    metrics: Annotated[list[Metric], CommaSeparated] = []
    """For `instruction`: [scores besides loss](outputs.md#scores)."""
    max_new_tokens: PositiveInt = 64
    """The longest response that is generated for `eval.metrics`."""
    bertscore_model: Text = "FacebookAI/xlm-roberta-base"
    """The encoder behind `bertscore`."""
    bertscore_layer: PositiveInt = 9
    """The layer of that encoder whose vectors are compared."""
    classifier: Text | None = None
    """An encoder that [judges synthetic text](synthetic-text.md#judging-the-text). Default: a word
    classifier."""
    tagger: Text | None = None
    """An entity tagger that [judges synthetic text](synthetic-text.md#judging-the-text)."""


def check_scores(recipe: "SiteRecipe") -> None:
    """Raises ValueError if the recipe asks for scores that its task cannot give."""
    if recipe.eval.metrics and recipe.task.kind != "instruction":
        raise ValueError("eval.metrics compares generated responses: it needs an instruction task.")


def score_names(recipe: "SiteRecipe") -> list[str]:
    """The scores besides loss that are means over rows, and so can be released with noise."""
    if recipe.method.traits.votes:
        return ["accuracy"]  # of a classifier that has learnt from the synthetic text
    return [*map(str, recipe.task.traits.scores), *recipe.eval.metrics]


def asked_scores(recipe: "SiteRecipe") -> tuple[list[Score], list[Score]]:
    """Besides the loss: those of the task, and those that eval.metrics adds."""
    if recipe.method.traits.votes:
        return [ACCURACY], []  # of a classifier that has learnt from the synthetic text
    own = [BUILT_IN[one] if isinstance(one, str) else one for one in recipe.task.traits.scores]
    return own, [BUILT_IN[name] for name in recipe.eval.metrics]
