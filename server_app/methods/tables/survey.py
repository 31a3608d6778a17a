"""The stage before any method on a table: each column's scale, and which sites stand out."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from fedloom.methods.tables import COMPARE, SURVEY, surveyed
from fedloom.recipe.table import Variable, variables_of
from fedloom.report.wording import listed
from server_app.job import Job
from server_app.methods.tables.private_survey import noisy_scales
from server_app.methods.tables.sums import Summing, as_tensors
from strategies.base import Order
from tasks.tables.frame import Frame
from tasks.tables.survey import Survey, survey_sums

_FINDINGS = {
    "scale": "the values are far from the other sites'. Check the unit of measure, and codes for "
    "a missing value",
    "coding": "the categories are not those of the other sites. Check the coding, and data.values",
    "missing": "most values are missing, unlike at the other sites",
    "unlisted": "some values are not in the recipe's list, and count as missing. The site can map "
    "them in its data set's values",
}


@dataclass(frozen=True)
class Surveyed:
    found: Survey
    floor: int  # the strictest site's allow.min_rows
    differences: dict[str, dict[str, str]]  # by site and column


def exact_survey(summing: Summing, variables: Sequence[Variable]) -> Surveyed:
    job, empty = summing.job, Frame.empty(variables)
    sums = summing.total(SURVEY, "Reading the rows", survey_sums(empty, empty))
    found = Survey.of_sums(sums, variables)
    floor = max(
        (r.report.table.floor for r in summing.replies.values() if r.report.table), default=1
    )
    order = Order(COMPARE, as_tensors(found.outline(floor)))
    replies = job.ask(COMPARE, "Comparing the sites", dict.fromkeys(summing.asked, order))
    known, differences = {one.name for one in variables}, {}
    for site, reply in replies.items():
        told = reply.report.table and reply.report.table.differs
        differences[site] = {name: kind for name, kind in (told or {}).items() if name in known}
        by_kind = defaultdict(list)
        for name, kind in differences[site].items():
            by_kind[kind].append(name)
        for kind, names in by_kind.items():
            job.warn(f"{site} stands out in {listed(names)}: {_FINDINGS[kind]}.")
    return Surveyed(found, floor, {site: dict(own) for site, own in differences.items() if own})


def standardise(job: Job) -> None:
    """For a model that is trained in rounds. One that it starts from brings its own scales."""
    task, summing = job.recipe.task, Summing(job)
    variables = variables_of(task)
    if all(one.name in task.scales for one in surveyed(job.recipe, variables)):
        return
    if job.recipe.privacy:
        found = noisy_scales(summing, variables)[0]
    else:
        survey = exact_survey(summing, variables).found
        # As for a category: divided by its small deviation, a rare mark would drown the rest.
        marks = [n for n, own in survey.moments.items() if own.is_binary and n in task.features]
        found = survey.scales() | {name: [survey.moments[name].mean, 1.0] for name in marks}
    job.settle(scales=found | task.scales)
