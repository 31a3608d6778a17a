"""A description of the cohort, at the site.

Leaves the site: the survey, and its rows up to some values and in each bin. Its own figures leave
too, without their small cells, unless the job is masked and it shares no scores.
"""

from client_app.methods.tables import survey
from client_app.methods.tables.survey import sent, upload, used_rows
from client_app.site import Answer, Site
from fedloom.messages import Request, TableFacts
from fedloom.methods.tables import HISTOGRAMS, QUARTILES
from fedloom.recipe.table import numbers_in
from tasks.tables.description import (
    MOST_EDGES,
    RANKS,
    cell_sums,
    own_figures,
    rank_sums,
)


def _ranks(site: Site, request: Request) -> Answer:
    if (rows := used_rows(site)) is None:
        return Answer("abstained")
    spans = sent(request, "spans", len(numbers_in(rows.variables)), RANKS, 2)
    return upload(rank_sums(rows, spans, site.table.cell_floor))


def _cells(site: Site, request: Request) -> Answer:
    if (rows := used_rows(site)) is None:
        return Answer("abstained")
    table, edges = site.table, sent(request, "edges", len(rows.variables), MOST_EDGES)
    least, facts = max(table.floor, site.recipe.method.min_cell), None
    if site.shows_own_figures and rows.unit_count >= least:
        facts = TableFacts(floor=table.floor, rows=len(rows), own=own_figures(rows, edges, least))
    return upload(cell_sums(rows, edges, table.cell_floor), facts)


ACTIONS = survey.ACTIONS | {QUARTILES: _ranks, HISTOGRAMS: _cells}
