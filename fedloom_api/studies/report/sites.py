"""The sections that answer a site's own question: am I better off?"""

from collections.abc import Iterator

from fedloom.report import plots
from fedloom.report.page import Section
from fedloom.report.table import Table
from fedloom_api.studies.site_verdicts import GUESS, START, SiteVerdicts, tally
from fedloom_api.studies.text import baseline_words, worst_first
from server_app.outputs.estimates import Estimate, is_within_noise
from server_app.report.text import interval_below, with_interval


def overview(verdicts: SiteVerdicts) -> Iterator[Section]:
    if not verdicts.sites:
        return
    rows = []
    for candidate in verdicts.candidates:
        counts = tally(verdicts.sites, candidate)
        row = {
            "Method": _titled(verdicts, candidate),
            "Better off": str(counts["better"]),
            "Unclear": str(counts["unclear"]),
            "Worse off": str(counts["worse"]),
            "No score": str(counts["no score"]),
        }
        if verdicts.subgroups:
            row["Subgroups worse off"] = str(tally(verdicts.subgroups, candidate)["worse"])
        rows.append(row)
    is_redrawn = any(finding.subject.replicate is not None for finding in verdicts.sites)
    yield Section(
        f"Is each site better off than {baseline_words(verdicts)}?",
        f"Sites by their test {verdicts.score}. Unclear means that a site has too few test rows to "
        "tell its difference from chance. Where nothing differs, chance alone can still put about "
        "one site in 40 among the better off, and as many among the worse off."
        + " Each replicate draws other sites, and all of them are counted."
        * is_redrawn,
        table=Table.of(rows),
    )


def details(verdicts: SiteVerdicts) -> Iterator[Section]:
    for candidate in verdicts.candidates:
        found = [
            (str(finding.subject), finding.standing(candidate), *_drawn(change))
            for finding in [*worst_first(verdicts.findings, candidate), verdicts.overall]
            if (change := finding.gains[candidate])
        ]
        if found:
            yield Section(
                f"Who gains with {candidate}",
                f"Right of the line is better than {baseline_words(verdicts)}. Bars are 95% "
                "intervals.",
                plots.intervals(found, verdicts.score),
            )
    names = list(verdicts.roles)
    subjects = {"Site": [*verdicts.sites, verdicts.overall], "Subgroup": verdicts.subgroups}
    for noun, findings in subjects.items():
        rows = [
            [str(one.subject)]
            + [interval_below(with_interval(verdicts.score, one.scores[n])) for n in names]
            for one in findings
        ]
        yield Section(
            f"Test {verdicts.score} of every {noun.lower()}",
            f"{verdicts.score.description} In brackets are 95% intervals.",
            table=Table([noun, *(_titled(verdicts, name) for name in names)], rows),
        )


def _drawn(gain: Estimate) -> tuple[float | None, plots.Pair]:
    """A gain within its noise has a bar and no mark."""
    return None if is_within_noise(gain) else gain.value, gain.interval or (gain.value, gain.value)


def _titled(verdicts: SiteVerdicts, name: str) -> str:
    role = verdicts.roles[name]
    return role.capitalize() if name in (START, GUESS) else f"{name} ({role})"
