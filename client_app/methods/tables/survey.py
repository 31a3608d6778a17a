"""The survey at the site: each column's moments and counts, exact or with noise.

Leaves the site: those sums, and without privacy the names of the columns in which it stands out.
"""

from collections.abc import Sequence

from client_app.gate.errors import SiteError
from client_app.site import Answer, Site
from fedloom.messages import Failure, Request, TableFacts
from fedloom.methods.tables import COMPARE, HISTOGRAMS, MAGNITUDES, MOMENTS, SURVEY, surveyed
from fedloom.recipe.table import numbers_in
from fedloom.tensors.exact_sums import Sums, as_digits
from tasks.tables import bounded
from tasks.tables.frame import Floats, Frame
from tasks.tables.survey import Survey, differences, survey_sums


def upload(sums: Sums, facts: TableFacts | None = None) -> Answer:
    try:
        return Answer(upload=as_digits(sums), table=facts)
    except OverflowError as error:
        raise SiteError(Failure.OUT_OF_RANGE, str(error)) from error


def sent(request: Request, name: str, *shape: int) -> Floats:
    """In a shape that the recipe decides. Another could broadcast over the rows."""
    return request.tensors[name].double().reshape(shape).numpy()


def used_rows(site: Site) -> Frame | None:
    """None if the site adds nothing to the job's sums."""
    rows = site.table.rows.complete() if _needs_complete(site) else site.table.rows
    lacks_intercept = site.recipe.task.site_intercepts and not len(rows)
    return rows if site.table.has_enough(rows) and not lacks_intercept else None


def _survey(site: Site, request: Request) -> Answer:
    table = site.table
    if (used := used_rows(site)) is None:
        return Answer("abstained")
    return upload(survey_sums(table.rows, used, table.cell_floor), TableFacts(floor=table.floor))


def _compare(site: Site, request: Request) -> Answer:
    table, frame, used = site.table, site.table.rows, used_rows(site)
    if not table.has_enough(frame):
        return Answer("abstained")
    part = Frame.empty(frame.variables) if used is None else used
    own = Survey.of_sums(survey_sums(frame, part), frame.variables)
    outline = {name: sent(request, name, -1) for name in ("counts", "moments")}
    if used is None:  # its rows are not among the others'
        outline["counts"] = outline["counts"] + own.outline(1)["counts"]
    differs = dict(differences(own, outline))
    for name, rows in frame.unlisted.items():
        differs |= {name: "unlisted"} if frame.units_in(rows) >= table.floor else {}
    return Answer(table=TableFacts(floor=table.floor, differs=differs))


def _magnitudes(site: Site, request: Request) -> Answer:
    names = [name for name in _numbers(site) if name not in site.recipe.task.ranges]

    def marks(rows: Frame) -> object:
        return bounded.magnitude_marks(rows, names, site.recipe.task.outcome)

    return upload({MAGNITUDES: site.table.noisy_sum(MAGNITUDES, marks, _needs_complete(site))})


def _histograms(site: Site, request: Request) -> Answer:
    variables = surveyed(site.recipe, site.table.variables)
    ranges = sent(request, "ranges", len(variables), 2)

    def marks(rows: Frame) -> object:
        return bounded.histogram_marks(rows, variables, ranges)

    return upload({HISTOGRAMS: site.table.noisy_sum(HISTOGRAMS, marks, _needs_complete(site))})


def _moments(site: Site, request: Request) -> Answer:
    ranges = sent(request, "ranges", len(names := _numbers(site)), 2)

    def values(rows: Frame) -> Floats:
        return bounded.moment_values(rows, names, ranges)

    return upload({MOMENTS: site.table.noisy_sum(MOMENTS, values, _needs_complete(site))})


def _numbers(site: Site) -> Sequence[str]:
    return numbers_in(surveyed(site.recipe, site.table.variables))


def _needs_complete(site: Site) -> bool:
    return site.recipe.method.traits.needs == "likelihood"


ACTIONS = {
    SURVEY: _survey,
    COMPARE: _compare,
    f"noisy-{MAGNITUDES}": _magnitudes,
    f"noisy-{HISTOGRAMS}": _histograms,
    f"noisy-{MOMENTS}": _moments,
}
