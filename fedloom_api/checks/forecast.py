"""What a private job's test scores will be able to show, before any budget is spent."""

import math
from collections.abc import Iterator, Mapping

from fedloom.privacy.budget import SCORE, mean_bound, plan_statistics
from fedloom.privacy.noisy_means import NoisyMean, units_needed
from fedloom.privacy.terms import Terms
from fedloom.recipe import Recipe
from fedloom.report.table import Table
from fedloom.report.wording import counted
from fedloom.scores import Mean
from fedloom.scores.clinical import squared_norm
from fedloom.scores.job import guess_of, scores_of

_SOME_SIZES = (20, 100, 1000, 10_000)
_MAX_SITES = 12


def forecast(recipe: Recipe, terms: Terms, test_units: Mapping[str, int] | None) -> Iterator[str]:
    """For the sites' own `test_units` if those are known, and else for a few sizes."""
    if recipe.privacy is None or not (release := plan_statistics(recipe, terms).get(SCORE)):
        return
    scores = scores_of(recipe)
    # The noise in a ratio or a histogram depends on how the rows fall, which is not known yet.
    score = scores.main if isinstance(scores.main, Mean) else scores.loss
    share = 0.5 if score.percent else 0.25
    values = squared_norm(scores.listed)
    # A classifier's first scores come with that of the commonest label.
    first = values + bool(guess_of(scores, recipe))
    noises = [release.noise_multiplier * mean_bound(count) for count in (first, values)]

    def shown(size: float) -> str:
        return score.amount(size) if score.percent else f"{size:.2f}"

    def row(name: str, units: int, sites: int = 1) -> list[str]:
        means = [NoisyMean(units, (2 * share - 1) * units, n * math.sqrt(sites)) for n in noises]
        if any(mean.is_all_noise for mean in means):
            return [name, f"{units:,}", "all noise: no score", "not measurable"]
        ends = [mean.interval(is_sample=score.percent) for mean in means]
        before, after = (score.ceiling * (high - low) / 2 for low, high in ends)
        return [name, f"{units:,}", f"± {shown(after)}", shown(math.hypot(before, after))]

    if test_units is None:
        rows = [row("a site", units) for units in _SOME_SIZES]
    else:
        by_size = sorted(test_units.items(), key=lambda site: site[1])
        if len(by_size) > _MAX_SITES:
            by_size = [by_size[0], by_size[len(by_size) // 2], by_size[-1]]
        rows = [row(*site) for site in by_size]
        rows.append(row("all sites", sum(test_units.values()), len(test_units)))
    near = f"{share:.0%}" if score.percent else f"{share * score.ceiling:g}"
    yield f"\nWhat can be measured of the test {score}, near {near}:"
    header = ["", "Test units", "95% interval", "Least measurable change"]
    yield from (f"  {line}" for line in Table(header, rows).text().splitlines())
    needed = counted(math.ceil(units_needed(noises[0])), "test unit")
    yield (
        f"A site needs about {needed} for a score, and a smaller change than the least is shown as "
        "not measurable. To measure more, raise data.test_share or privacy.statistics_share."
    )
