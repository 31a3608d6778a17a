"""Writes a job's report.html. A section appears if the results hold something for it."""

from collections.abc import Iterator
from typing import Any

from fedloom.masking import LEAST_SITES
from fedloom.recipe.task_kinds import NO_MODEL
from fedloom.report.page import Page, Section
from fedloom.report.table import Row, Table
from fedloom.report.wording import counted, number
from server_app.outputs.folder import OutputFolder
from server_app.outputs.stored import StoredJob
from server_app.report import scores, synthetic, tables, training
from server_app.report.text import costs, headline, largest_epsilon


def write_report(output: OutputFolder) -> None:
    job = StoredJob(output)
    summary, recipe, epsilon = job.summary, job.recipe, largest_epsilon(job, "epsilon")
    model = "" if recipe.task.model == NO_MODEL else f" on {recipe.task.model}"
    Page(
        subject=f"{recipe.method.name}{model}, {counted(len(summary['sites']), 'site')}",
        headline=headline(job),
        facts=costs(job) | ({"Largest epsilon": epsilon} if epsilon else {}),
        warnings=[*filter(None, [summary.get("error")]), *summary["warnings"]],
        sections=[
            *scores.worth_joining(job),
            *synthetic.sections(job),
            *tables.sections(job),
            *scores.by_language(job),
            *scores.by_site(job),
            *training.levels(job),
            *_masks(job),
            *_privacy(job),
            *training.activity(job),
            *training.validation(job),
            *training.composition(job),
            *training.merging(job),
        ],
        recipe=output.recipe.read_text(encoding="utf-8"),
    ).write(output.report)


def _masks(job: StoredJob) -> Iterator[Section]:
    if not (facts := job.summary.get("secure_aggregation")):
        return
    fewest, showed = facts["fewest_updates"], facts["showed_scores"]
    sums = f"Only sums, each of {counted(fewest, 'site')} or more" if fewest else "Nothing"
    if fewest and fewest < LEAST_SITES:
        sums = f"Sums of as few as {counted(fewest, 'site')}, where a site is not hidden"
    scores = f"Only sums of {LEAST_SITES} sites or more"
    rows = [
        ["Updates, votes and counts", sums],
        ["Losses, and numbers of rows and tokens", scores],
        [
            "Test scores",
            f"Those of {', '.join(showed)}, who chose to show them" if showed else scores,
        ],
        ["Steps, pauses and other decisions; timing; privacy spend", "Each site's own"],
        ["Training rows", "Each site's, rounded up to a power of two; its steps can tell more"],
        ["Which splits, languages and subgroups have enough rows to score", "Each site's own"],
    ]
    yield Section(
        "Secure aggregation",
        "The sites masked what they sent, and the masks cancelled only in the sum. A site reads "
        "its own scores and verdict at home, with: fedloom scores KIT",
        table=Table(["Value", "What the coordinator saw"], rows, left=2),
    )


def _privacy(job: StoredJob) -> Iterator[Section]:
    has_trained = job.summary["cost"]["steps"] > 0
    if job.recipe.privacy is None:
        seen = "updates, row counts and losses, and the result can memorise rows"
        seen = f"each site's {seen if has_trained else 'row counts and exact figures'}"
        if "secure_aggregation" in job.summary:
            seen = "exact sums, and the result can memorise rows"
        yield Section(
            "Privacy", f"This job was not differentially private. The coordinator saw {seen}."
        )
        return
    spends = {name: site["privacy"] for name, site in job.summary["sites"].items()}
    held_out = (
        "Rows in a split that a site declared public are not covered, and their scores are exact. "
        "All other losses and scores are noised and charged"
        if any(spend["public_splits"] for spend in spends.values() if spend)
        else "No split was declared public, so all losses and scores here are noised and charged"
    )
    if job.summary.get("synthetic", {}).get("evaluation"):
        held_out += ", except for the comparison with real rows, which only a simulation can make"
    rows = [
        {"Site": name, **(_spend_cells(spend) if spend else {})} for name, spend in spends.items()
    ]
    noise = "its own full noise"
    if any("joint_epsilon" in spend for spend in spends.values() if spend):
        noise = "its share of the noise to votes and counts, and its full noise to all else"
    yield Section(
        "Privacy",
        f"Each site added {noise}{', and trained only by DP-SGD' * has_trained}. Its "
        "epsilon bounds what all its replies together can tell, even to the coordinator, about one "
        "unit being added to or removed from its data. That covers its updates, counts and votes, "
        f"its size, its decisions and the job's result. {held_out}. Token counts, training losses "
        "and timings were withheld. Not covered: when a reply arrived, and whether a site failed.",
        table=Table.of(rows),
    )


def _spend_cells(spend: dict[str, Any]) -> Row:
    return {
        "Unit": spend["unit"] or "row",
        "Epsilon, this job": number(spend["job_epsilon"]),
        **(
            {"If the others added theirs": number(spend["joint_epsilon"])}
            if "joint_epsilon" in spend
            else {}
        ),
        "Epsilon, all jobs": "unbounded" if spend["epsilon"] is None else number(spend["epsilon"]),
        "Delta": f"{spend['delta']:g}",
        "Cap": f"{spend['epsilon_cap']:g}" if spend["epsilon_cap"] else "none",
        "Noise": number(spend["noise_multiplier"], "g"),
        "Sample rate": number(spend["sample_rate"], ".3g"),
        "Public splits": ", ".join(spend["public_splits"]) or "none",
    }
