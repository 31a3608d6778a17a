"""The figures that travel in `Scores` beside a task's own scores, and help to judge those."""

from collections.abc import Mapping

from fedloom.recipe import SiteRecipe

# Keys of `means`, and never by language. A site of an earlier release sends none of them.
COMMONEST = "commonest_accuracy"  # of always giving the site's commonest training label
TOP_SHARE = "top_share"  # of the test rows, those that get the label which is given most
# Before a noised score's name, the noisy sum that it was read from; before UNITS, the noisy count.
# Unlike the means, these are not held to a range, so those of many sites add up without bias.
SUM = "sum/"

# A key of `errors`: how many independent units they rest on. Absent: as many as there are rows.
UNITS = "units"


def classifies(recipe: SiteRecipe) -> bool:
    return "accuracy" in recipe.task.traits.scores and not recipe.method.traits.votes


def own_scores(figures: Mapping[str, float]) -> dict[str, float]:
    """Without the figures that only help to judge them."""
    return {
        name: value
        for name, value in figures.items()
        if name not in (COMMONEST, TOP_SHARE) and not name.startswith(SUM)
    }
