"""The sections on a job's test scores, none of which they know by name."""

from collections.abc import Iterator, Mapping

from fedloom.report import plots
from fedloom.report.page import Section
from fedloom.report.table import Row, Table
from server_app.outputs.comparison import WAYS
from server_app.outputs.outcome import MOMENTS, Comparison, Outcome
from server_app.outputs.stored import StoredJob
from server_app.report import clinical, joining
from server_app.report.text import (
    has_test_scores,
    interval_below,
    score_cells,
    score_notes,
    shown,
    site_name,
)


def worth_joining(job: StoredJob) -> Iterator[Section]:
    if not (rows := joining.estimates(job)):
        return
    marks = [
        (name, [(x.value, x.interval) if x else None for x in ways.values()]) for name, ways in rows
    ]
    table = joining.table(job, rows)
    cells = [[name, *map(interval_below, figures)] for name, *figures in table.rows]
    yield Section(
        "Was it worth joining?",
        f"{joining.finding(job, rows)} {joining.how_compared(job)}",
        plots.side_by_side([marks[-1], *marks[:-1]], WAYS, job.scores.main),
        Table(table.header, cells[:-1], cells[-1:]),
    )


def by_language(job: StoredJob) -> Iterator[Section]:
    across, counts, outcome = job.summary["across_languages"], job.summary["languages"], job.outcome
    for name in across["before"]:
        score = outcome.scores[name]
        if score != outcome.score and score in clinical.scores_in(job):
            continue
        found = {lang: one for lang, one in outcome.languages(score).items() if lang in counts}
        rows = []
        for language, one in found.items():
            cells = score_cells(outcome, one)
            if outcome.against_commonest:  # which sites do not score by language
                cells = {"After": cells["Result"]}
            rows.append(
                {"Language": language, "Test rows": f"{counts[language]['rows']:,}", **cells}
            )
        footer = [
            {"Language": label}
            | {m.capitalize(): shown(score, across[m].get(name, {}).get(key)) for m in MOMENTS}
            for key, label in (("mean", "Mean"), ("spread", "Spread (standard deviation)"))
        ]
        yield Section(
            f"{score.title} by language",
            f"{score.description} Each language pools its test rows from all sites.",
            None if outcome.against_commonest else _changes(outcome, found),
            Table.of(rows, footer),
        )


def by_site(job: StoredJob) -> Iterator[Section]:
    outcome, work = job.outcome, {site: _work(job, site) for site in job.summary["sites"]}
    if not has_test_scores(job):
        yield Section("Sites", f"None was scored: {', '.join(work)}.")
        return
    reference = "the starting model"
    if outcome.against_commonest:
        reference = "its commonest training label for every row,"
    text = f"Each site's test {outcome.score} with {reference} and with its final predictor."
    if "synthetic" in job.summary:
        text = (
            f"The {outcome.score} on each site's test rows of a word classifier that has learnt "
            "from the whole pool (before), or from the far smaller result (after)."
        )
    if not outcome.has_start:
        text = f"Each site's test {outcome.score} with the given model."
    elsewhere = clinical.scores_in(job)
    for score in [s for s in outcome.scores.listed if s == outcome.score or s not in elsewhere]:
        found, is_main = outcome.by_site(score), score == outcome.score
        rows = [
            {**(work[site] if is_main else {"Site": site}), **_cells(outcome, one)}
            for site, one in found.items()
        ]
        footer = [{"Site": "All rows", **_cells(outcome, outcome.over_all_sites(score))}]
        table = Table.of(rows, footer) if len(outcome.at_home) < len(rows) else Table.of(footer)
        is_plotted = is_main if outcome.against_commonest else not job.summary["languages"]
        plot = _changes(outcome, found) if is_plotted else None
        notes = [text, score.description, *score_notes(outcome)] if is_main else [score.description]
        if is_main or any(one.result for one in found.values()):
            yield Section(f"{score.title} by site", " ".join(notes), plot, table, not is_main)
        if is_main:
            yield from clinical.sections(job)


def _cells(outcome: Outcome, one: Comparison) -> Row:
    cells = score_cells(outcome, one)
    return {k: interval_below(text) for k, text in cells.items()} if one.is_noised else cells


def _work(job: StoredJob, name: str) -> Row:
    site = job.summary["sites"][name]
    rows = cut = "withheld" if site["rows"] else "n/a"
    if site["rows"].get("train") is not None:
        rows, cut = (
            f"{site['rows']['train']:,}",
            f"{sum(filter(None, site['truncated'].values())):,}",
        )
    cells = {"Site": site_name(job, name), "Training rows": rows}
    if "synthetic" not in job.summary:  # whose rows are scored by a classifier that cuts none
        cells["Rows cut"] = cut
    return cells | {"Steps": f"{site['steps']:,}"} if job.summary["cost"]["steps"] else cells


def _changes(outcome: Outcome, found: Mapping[str, Comparison]) -> str | None:
    """A line from one noisy figure to another would draw the noise as a change."""
    pairs = {
        name: (one.reference.value, one.result.value)
        for name, one in found.items()
        if one.reference and one.result and one.verdict != "not measurable"
    }
    if not pairs or not (outcome.has_start or outcome.against_commonest):
        return None
    one = next(iter(found.values()))
    ends = [column.lower() for column in score_cells(outcome, one)]
    return plots.changes(pairs, one.score, ends)
