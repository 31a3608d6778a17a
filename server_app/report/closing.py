"""What a finished job prints."""

from fedloom.report.table import Table
from fedloom.scores.clinical import by_label
from server_app.outputs.curves import RISING_LOSS
from server_app.outputs.folder import OutputFolder
from server_app.outputs.stored import StoredJob
from server_app.report import cohort, joining, regression
from server_app.report.text import (
    comparison,
    costs,
    has_test_scores,
    headline,
    largest_epsilon,
    regression_notes,
    score_cells,
    score_notes,
    site_name,
    with_interval,
)


def closing_text(output: OutputFolder, examples: str = "") -> str:
    job = StoredJob(output)
    summary, outcome = job.summary, job.outcome
    lines = ["", headline(job), ""]
    if statistics := summary.get("statistics"):
        lines += [
            cohort.table_one(statistics, by_site=False).text(),
            cohort.explanation(statistics),
        ]
    if fit := summary.get("regression"):
        lines += [
            regression.table(fit).text(),
            *regression_notes(job),
            *[""] * has_test_scores(job),
        ]
    if evaluation := summary.get("synthetic", {}).get("evaluation"):
        lines.append(comparison(evaluation).text())
    elif has_test_scores(job):
        languages = {} if outcome.against_commonest else outcome.languages(outcome.score)
        shown = {name: one for name, one in outcome.sites.items() if name not in outcome.at_home}
        named = [*(languages or shown).items(), ("all rows", outcome.overall)]
        rows = [
            {f"Test {outcome.score}": site_name(job, n), **score_cells(outcome, one)}
            for n, one in named
        ]
        if outcome.score.name != "auroc" and "auroc" in map(str, by_label(job.scores.listed)):
            auroc, sites = job.scores["auroc"], [*([site] for site in shown), outcome.replies]
            for row, own in zip(rows, sites, strict=True) if not languages else ():
                row[auroc.title] = with_interval(auroc, outcome.result_at(own, auroc))
        lines += [Table.of(rows).text(), *score_notes(outcome)]
    lines += [f"Warning: {w}" for w in summary["warnings"] if w.startswith(RISING_LOSS)] + [""]
    lines += [*joining.closing_lines(job), *[examples, ""] * bool(examples)]
    lines.append(" ".join(f"{name}: {value}." for name, value in costs(job).items()))
    if spent := largest_epsilon(job, "job_epsilon"):
        in_all = largest_epsilon(job, "epsilon")
        lines.append(f"Largest epsilon at a site: {spent} in this job, {in_all} in all its jobs.")
    if joint := largest_epsilon(job, "joint_epsilon"):
        lines.append(f"In this job it is {joint} if the other sites added their shares of noise.")
    places = [output.statistics, output.coefficients, output.curves]
    places += [output.path / "adapter", output.path / "model", output.synthetic]
    held = [f"Result:  {path}" for path in places if path.exists()]
    if not held and summary["cost"]["steps"]:
        held = [f"Each site has its own result: `fedloom export KIT --job {summary['job']}` there."]
    return "\n".join([*lines, *held, f"Report:  {output.report}"])
