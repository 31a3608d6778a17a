"""Learning curves, from a job's records."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from fedloom.masking import SUMMED
from fedloom.methods.head import HEAD
from fedloom.recipe import SiteRecipe
from server_app.outputs.estimates import Estimate, noised_check

RISING_LOSS = "Validation loss rose"  # how the warning of that begins

# How much an exact loss wavers. Of the first round's, since one near zero doubles by chance.
_SLIGHT_RISE = 0.02


def by_round(records: Sequence[Mapping[str, Any]], measure: str) -> dict[str, dict[int, float]]:
    """Each site's curve."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for record in records:
        # A judged level may be deleted, and the head's rounds have numbers of their own.
        if measure in record and "kept" not in record and record["stage"] != HEAD:
            # A check that rides with a round's training measures the round before.
            is_early = "counted" in record and measure == "validation_loss"
            curves[record["site"]][record["round"] - is_early] = record[measure]
    return curves


def mean_curve(curves: Sequence[Mapping[int, float]]) -> dict[int, float]:
    """A curve that has paused or ended keeps its last value, or the mean would jump."""
    latest: dict[int, float] = {}
    mean = {}
    for step in sorted({step for curve in curves for step in curve}):
        latest |= {n: curve[step] for n, curve in enumerate(curves) if step in curve}
        mean[step] = fmean(latest.values())
    return mean


def checks(
    recipe: SiteRecipe, records: Sequence[Mapping[str, Any]]
) -> dict[str, dict[int, Estimate]]:
    """Each site's validation losses, without those that are all privacy noise."""
    sizes = {record["site"]: record["train_rows"] for record in records if "train_rows" in record}
    noised = {
        record["site"]
        for record in records
        if "privacy" in record and "validation" not in record["privacy"]["public_splits"]
    }
    for record in records if noised else ():
        if record["site"] == SUMMED and (sites := record["sites"].get("validation_loss")):
            noised.add(SUMMED)
            # A mean of n noised checks is as exact as one with the root of n times the units.
            sizes[SUMMED] = round(record.get("train_rows", 0) / sites**0.5) or sizes.get(SUMMED, 0)

    def judged(site: str, loss: float, first: float) -> Estimate | None:
        if site in noised:
            return noised_check(recipe, loss, sizes.get(site, 0))
        return Estimate(loss, (loss, loss + _SLIGHT_RISE * abs(first)))

    curves = {
        site: {
            step: one
            for step, loss in curve.items()
            if (one := judged(site, loss, curve[min(curve)]))
        }
        for site, curve in by_round(records, "validation_loss").items()
    }
    return {site: curve for site, curve in curves.items() if curve}


def validation_curves(
    recipe: SiteRecipe, records: Sequence[Mapping[str, Any]]
) -> dict[str, dict[int, float]]:
    return {
        site: {step: check.value for step, check in curve.items()}
        for site, curve in checks(recipe, records).items()
    }


def drowned_checks(recipe: SiteRecipe, records: Sequence[Mapping[str, Any]]) -> list[str]:
    """The sites whose validation losses are all privacy noise."""
    telling = checks(recipe, records)
    return [site for site in by_round(records, "validation_loss") if site not in telling]


def has_risen(curve: Mapping[int, Estimate]) -> bool:
    """Whether the last check's interval lies wholly above an earlier one's."""
    intervals = [interval for step in sorted(curve) if (interval := curve[step].interval)]
    return intervals[-1][0] > min(high for _, high in intervals)
