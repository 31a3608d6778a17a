"""The sections that answer a site's own question: am I better off?"""

from collections.abc import Iterator

from fedloom_api.studies.report import plots
from fedloom_api.studies.site_verdicts import GUESS, START, SiteVerdicts, tally
from fedloom_api.studies.text import baseline_words, with_interval, worst_first
from server_app.outputs.estimates import Estimate, Standing
from server_app.report.sections import Section, Table

_STANDINGS: tuple[Standing, ...] = ("better", "unclear", "worse", "no score")


def overview(verdicts: SiteVerdicts, suffix: str) -> Iterator[Section]:
    if not verdicts.sites:
        return
    rows = []
    for candidate in verdicts.candidates:
        counts = tally(verdicts.sites, candidate)
        subgroups = [str(tally(verdicts.subgroups, candidate)["worse"])] * bool(verdicts.subgroups)
        rows.append(
            [_titled(verdicts, candidate), *(str(counts[s]) for s in _STANDINGS), *subgroups]
        )
    header = ["Method", "Better off", "Unclear", "Worse off", "No score"]
    is_redrawn = any(finding.subject.replicate is not None for finding in verdicts.sites)
    yield Section(
        f"Is each site better off than {baseline_words(verdicts)}?{suffix}",
        f"Sites by their test {verdicts.score}. Unclear means that a site has too few test rows to "
        "tell its difference from chance. Where nothing differs, chance alone can still put about "
        "one site in 40 among the better off, and as many among the worse off."
        + " Each replicate draws other sites, and all of them are counted."
        * is_redrawn,
        table=Table(header + ["Subgroups worse off"] * bool(verdicts.subgroups), rows),
    )


def details(verdicts: SiteVerdicts, suffix: str, folded: bool) -> Iterator[Section]:
    for candidate in verdicts.candidates:
        found = [
            (str(finding.subject), change, finding.standing(candidate))
            for finding in [*worst_first(verdicts.findings, candidate), verdicts.overall]
            if (change := finding.gains[candidate])
        ]
        if found:
            yield Section(
                f"Who gains with {candidate}{suffix}",
                f"Right of the line is better than {baseline_words(verdicts)}. Bars are 95% "
                "intervals.",
                plots.gains(found, f"gain in test {verdicts.score}"),
                folded=folded,
            )
    for noun, findings in (
        ("Site", [*verdicts.sites, verdicts.overall]),
        ("Subgroup", verdicts.subgroups),
    ):
        if findings:
            yield Section(
                f"Test {verdicts.score} of every {noun.lower()}{suffix}",
                "With 95% intervals.",
                table=Table(
                    [noun, *(_titled(verdicts, name) for name in verdicts.roles)],
                    [
                        [str(f.subject), *(_on_two_lines(f.scores[n]) for n in verdicts.roles)]
                        for f in findings
                    ],
                    is_prose=True,
                ),
                folded=folded,
            )


def _on_two_lines(estimate: Estimate | None) -> str:
    return with_interval(estimate).replace(" (", "\n(")


def _titled(verdicts: SiteVerdicts, name: str) -> str:
    role = verdicts.roles[name]
    return role.capitalize() if name in (START, GUESS) else f"{name} ({role})"
