"""Describes the cohort, as a paper's Table 1 does.

Leaves the site: sums and counts, and its own figures if it shows them. Small cells are hidden here,
before anything is written. A private job's are noised at the sites instead.
"""

import math
from collections.abc import Sequence

import numpy as np

from fedloom.methods.tables import HISTOGRAMS, QUARTILES
from fedloom.recipe.table import Variable
from fedloom.report.wording import listed, round_step
from fedloom.tensors import Tensors
from server_app.job import Job
from server_app.methods import Result
from server_app.methods.tables.private_survey import NoisySurvey, noisy_survey
from server_app.methods.tables.sums import Summing
from server_app.methods.tables.survey import exact_survey
from server_app.outputs.cohort import Column, Figures, cell_names, suppressed, write_statistics
from tasks.tables import description
from tasks.tables.frame import Floats, Frame
from tasks.tables.measures import LANGUAGE, measured_variables
from tasks.tables.survey import Moments

_SEARCHES = 4  # each narrows a quartile down to one of `description.PARTS`
_CLEAR = 3  # deviations of the noise


def describe(job: Job, start: Tensors) -> Result:
    summing, variables = Summing(job), measured_variables(job.recipe)
    if job.recipe.privacy:
        found = noisy_survey(summing, variables)
        columns = [_noised(one, found) for one in variables if one.name not in found.lost]
        facts: dict[str, object] = {"rows": max(round(found.units), 0), "noise": found.noise}
    else:
        columns, facts = _exact(summing, variables)
    is_table = job.task.columns.is_table
    shown = [one.as_json() for one in columns if is_table or one.has_values]
    write_statistics(job.output.statistics, statistics := facts | {"columns": shown})
    return Result(0, facts={"statistics": statistics})


def _exact(
    summing: Summing, variables: Sequence[Variable]
) -> tuple[list[Column], dict[str, object]]:
    survey, empty = exact_survey(summing, variables), Frame.empty(variables)
    moments, rows = survey.found.moments, survey.found.rows
    least = max(survey.floor, summing.job.recipe.method.min_cell)
    if survey.found.used_units < least:
        summing.job.warn(f"There are fewer than {least} patients, so nothing is shown.")
        return [], {"rows": None, "min_cell": least}
    quartiles = dict(zip(moments, _quartiles(summing, empty, list(moments.values())), strict=True))
    edges = np.full((len(variables), description.MOST_EDGES), np.inf)
    for place, one in enumerate(variables):
        if not one.is_category:
            ends = _edges(moments[one.name], quartiles[one.name], least)
            edges[place, : len(ends)] = ends
    like = description.cell_sums(empty, edges)
    sums = summing.total(HISTOGRAMS, "Counting the rows", like, {"edges": edges})

    told = {site: reply.report.table for site, reply in summing.replies.items()}
    sharing = {site: facts for site, facts in told.items() if facts and facts.own and facts.rows}
    while sharing and 0 < rows - sum(facts.rows or 0 for facts in sharing.values()) < least:
        del sharing[min(sharing, key=lambda site: sharing[site].rows or 0)]
    columns = []
    for place, one in enumerate(variables):
        (counts, units), figures = sums[str(place)], np.full(len(description.FIGURES), np.nan)
        if (own := moments.get(one.name)) and own.count > 1 and not own.is_withheld:
            figures = np.array([own.mean, own.deviation, *quartiles[one.name]])
        sites = {
            site: Figures.of_line(facts.rows or 0, facts.own[one.name])
            for site, facts in sharing.items()
            if facts.own and len(facts.own.get(one.name, ())) == len(counts) + len(figures)
        }
        names = cell_names(one, edges[place], bool(own and own.is_binary))
        column = Column(one.name, one.kind, names, Figures(rows, counts, figures), sites)
        columns.append(suppressed(column, units, least))
    if survey.floor > 1 and not summing.job.is_masked:
        _warn_of_blur(summing.job, [name for name, one in moments.items() if one.is_withheld])
    sizes = {site: facts.rows for site, facts in sharing.items()}
    return columns, {"rows": rows, "min_cell": least, "sites": sizes, "differs": survey.differences}


def _quartiles(summing: Summing, empty: Frame, moments: Sequence[Moments]) -> Floats:
    """As pandas gives them: between the two rows on either side of the share."""
    shares = np.array(list(description.QUARTILES.values()))
    places = np.array([max(one.count - 1, 0) * shares for one in moments]).reshape(-1, len(shares))
    ranks = np.hstack([np.floor(places), np.ceil(places)]) + 1
    # No row next to a quartile is three deviations from the mean, by Cantelli's inequality.
    reach = [(one.mean, 3 * one.deviation + 1e-12 * abs(one.mean)) for one in moments]
    spans = np.array([[(mean - far, mean + far)] * description.RANKS for mean, far in reach])
    for number in range(1, _SEARCHES + 1) if moments else ():
        like, title = description.rank_sums(empty, spans), f"Finding the quartiles, step {number}"
        counts = summing.total(QUARTILES, title, like, {"spans": spans}, number)["ranks"]
        part = (counts < ranks[..., None]).sum(axis=-1).clip(max=description.PARTS - 1)
        marks = np.concatenate([spans[..., :1], description.marks_in(spans)], axis=-1)
        spans = np.take_along_axis(marks, part[..., None] + [0, 1], axis=-1)
    values = np.array([_plainest(*span) for span in spans.reshape(-1, 2).tolist()])
    below, above = np.split(values.reshape(ranks.shape), 2, axis=1)
    found: Floats = below + (above - below) * (places % 1)
    return found


def _plainest(low: float, high: float) -> float:
    """The number in that span with the fewest digits, which is what a person wrote."""
    middle = (low + high) / 2
    rounded = (0.0, *(float(f"{middle:.{digits}g}") for digits in range(1, 18)))
    return next(value for value in rounded if low <= value <= high)


def _edges(moments: Moments, quartiles: Floats, least: int) -> list[float]:
    """Round ones, about as many as leave each bin well filled."""
    first, median, third = quartiles.tolist()
    if moments.is_binary:
        return [1.0]
    if not (spread := third - first):  # most rows have one value
        return [median, float(np.nextafter(median, np.inf))]
    step = round_step(3 * spread / min(max(moments.count / (5 * least), 4), 12))
    numbers = range(math.ceil((first - spread) / step), math.floor((third + spread) / step) + 1)
    return sorted({float(f"{n * step:.15g}") for n in numbers})[: description.MOST_EDGES]


def _warn_of_blur(job: Job, withheld: Sequence[str]) -> None:
    job.warn(
        "The job is not masked, so the sites blurred their values, and the overall quartiles and "
        "histograms are approximate."
        + f" Some site withheld {listed(withheld)}, for too few rows."
        * bool(withheld)
    )


def _noised(variable: Variable, found: NoisySurvey) -> Column:
    counts, figures = found.counts[variable.name], np.full(len(description.FIGURES), np.nan)
    edges, is_clear = found.edges.get(variable.name, np.zeros(0)), counts > _CLEAR * found.noise
    if not variable.is_category and is_clear[:-1].any():
        figures[:2] = found.moments[variable.name][:2]
    if not variable.is_category and is_clear[:-1].sum() > 3:  # fewer may be a few whole numbers
        below = np.maximum.accumulate(counts[:-1].cumsum())
        shares = np.array(list(description.QUARTILES.values()))
        figures[2:] = np.interp(shares * below[-1], below[:-1], edges)
    if variable.name == LANGUAGE:  # among all the world's, noise alone would seem to fill some
        counts = counts * (counts > 1.5 * _CLEAR * found.noise)
    whole = Figures(max(round(found.units), 0), counts.round().clip(0), figures)
    return Column(variable.name, variable.kind, cell_names(variable, edges), whole, {})
