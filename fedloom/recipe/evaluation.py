"""The recipe's [eval] table."""

import re
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import AfterValidator, PositiveInt

from fedloom.errors import suggestion
from fedloom.recipe.own_code import imported, is_import_path
from fedloom.recipe.values import CommaSeparated, Section, Text
from fedloom.scores import BUILT_IN, LOSS, OF_RESPONSES, TOP_SHARE, UNITS, Score

if TYPE_CHECKING:
    from fedloom.recipe import SiteRecipe

# A score's name is a key in a reply, and a column in a study's results.csv beside these.
_TAKEN = rf"{UNITS}|{TOP_SHARE}|method|partition|replicate|site|steps|models|epsilon|before_.*"
_FREE_NAME = re.compile(rf"(?!({_TAKEN}|.*_rows)$)[A-Za-z]\w{{0,39}}", re.ASCII)


def _known_or_own(name: str) -> str:
    known = [score.name for score in OF_RESPONSES]
    if name not in known and not is_import_path(name):
        raise ValueError(
            f"there is no score {name!r}. {suggestion(name, known)} A score of your own is named "
            "module:Name or file.py:Name"
        )
    return name


Metric = Annotated[str, AfterValidator(_known_or_own)]


class EvalSettings(Section):
    """Checks and scores."""

    max_rows: PositiveInt = 64
    """Validation rows per site and check, the same ones each time."""
    test_rows: PositiveInt = 512
    """Test rows per site, the same ones before and after."""
    subgroup: Text | None = None
    """A column by whose values [test scores are divided](studies.md#subgroups), besides `lang`."""
    metrics: Annotated[list[Metric], CommaSeparated] = []
    """More [scores](outputs.md#scores): [your own](own-score.md), and for `instruction` also
    `exact_match`, `rouge1`, `rougeL` and `bertscore`."""
    main_score: Text | None = None
    """The score that the headline and verdicts go by. Default: the task's first, else `loss`."""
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

    @property
    def models(self) -> list[str]:
        """Those that a site loads to work out `metrics`."""
        return [self.bertscore_model] * ("bertscore" in self.metrics)


def check_scores(recipe: "SiteRecipe") -> None:
    """Raises ValueError if the recipe asks for scores that the job cannot give."""
    if BUILT_IN.keys() & recipe.eval.metrics and recipe.task.kind != "instruction":
        raise ValueError("eval.metrics compares generated responses: it needs an instruction task.")
    of_task, added = asked_scores(recipe)
    for source, score in zip(recipe.eval.metrics, added, strict=True):
        if is_import_path(source) and not (isinstance(score, Score) and score.of):
            raise ValueError(
                f"eval.metrics: {source} must be a Mean, Ratio or Histogram with a function `of`."
            )
    names = [*map(str, of_task + added)]
    if (main := recipe.eval.main_score) and main not in (known := [LOSS.name, *names]):
        raise ValueError(
            f"eval.main_score: the job has no score {main!r}. {suggestion(main, known)}"
        )
    for score in of_task + added:
        if score is BUILT_IN.get(name := str(score)):
            continue
        if not isinstance(score, Score) or type(score) is Score:
            raise ValueError(f"The score {name} must be a Mean, Ratio or Histogram.")
        if name in BUILT_IN or names.count(name) > 1 or not _FREE_NAME.fullmatch(name):
            raise ValueError(
                f"A score cannot be named {name!r}. Choose a name that is not taken, of at most 40 "
                "letters, digits and underscores."
            )
        if recipe.privacy and not (score.bound or score.percent):
            raise ValueError(
                f"The score {name} needs a bound to be used with [privacy]: the most that one row "
                "can count for."
            )


def asked_scores(recipe: "SiteRecipe") -> tuple[list[Any], list[Any]]:
    """Besides the loss: those of the task, and those that eval.metrics adds."""
    added = [BUILT_IN.get(name) or imported(name) for name in recipe.eval.metrics]
    return list(recipe.method.traits.scores or recipe.task.traits.scores), added
