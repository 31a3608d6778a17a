"""Results and verdicts in plain words and small tables, for the terminal and the report."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fedloom.report.table import Row, Table
from fedloom.report.wording import counted, number
from fedloom.scores import Score
from fedloom.scores.job import recorded_scores
from fedloom_api.studies.method_verdicts import TAIL
from fedloom_api.studies.site_verdicts import GUESS, START, Finding, SiteVerdicts, tally
from fedloom_api.studies.statistics import ALPHA
from server_app.report.text import gain_text, shown

Record = dict[str, Any]

_MAX_ROWS = 25


def change(comparison: Record, score: Score, statistic: str) -> str:
    test = comparison["scores"][score.name][statistic]
    is_clear, gain = test["p_holm"] <= ALPHA, test["gain"]
    if comparison.get("noised") and not is_clear:
        return "not measurable"
    if not gain:
        return "the same"
    doubt = "" if is_clear else " (could be chance)"
    return f"{score.amount(gain)} {'worse' if gain < 0 else 'better'}{doubt}"


def idle_classifiers(cells: Sequence[Record]) -> list[str]:
    """One method can beat another though neither has learnt anything."""
    runs: dict[tuple[str, str], list[bool]] = defaultdict(list)
    for cell in cells:
        if cell["status"] == "completed":
            runs[cell["method"], cell["partition"]].append(cell.get("has_learnt") is False)
    return [
        f"{method} on {partition} was not shown to beat the commonest label in {sum(idle)} of "
        f"{counted(len(idle), 'run')}."
        for (method, partition), idle in runs.items()
        if any(idle)
    ]


def baseline_words(verdicts: SiteVerdicts) -> str:
    if verdicts.roles[verdicts.baseline] == "alone":
        return "training alone"
    if verdicts.baseline == GUESS:
        return "with the commonest label"
    return "with the starting model" if verdicts.baseline == START else f"with {verdicts.baseline}"


def site_sentence(verdicts: SiteVerdicts, candidate: str) -> str:
    counts = tally(verdicts.sites, candidate)
    if not verdicts.sites:
        return f"All sites together, with {candidate} and {baseline_words(verdicts)}:"
    unscored = f" Without a score: {counts['no score']}." if counts["no score"] else ""
    return (
        f"With {candidate}, {counts['better']} of {len(verdicts.sites)} sites are clearly better "
        f"off than {baseline_words(verdicts)}, and {counts['worse']} clearly worse off.{unscored}"
    )


def withholding_note(verdicts: SiteVerdicts) -> list[str]:
    sites = ", ".join(verdicts.withholding)
    return [f"Subgroups that are private or too small are not checked at {sites}."] * bool(sites)


def worst_first(findings: Sequence[Finding], candidate: str) -> list[Finding]:
    return sorted(findings, key=lambda f: g.value if (g := f.gains[candidate]) else -math.inf)


def verdicts_text(verdicts: SiteVerdicts) -> str:
    lines = [] if verdicts.partition is None else [f"Partition {verdicts.partition}"]
    lines += [*verdicts.notes, ""] * bool(verdicts.notes)
    score, floor = verdicts.score, GUESS if GUESS in verdicts.roles else START
    for candidate in verdicts.candidates:
        names = list(dict.fromkeys([floor, verdicts.baseline, candidate]))
        findings = worst_first(verdicts.findings, candidate)
        rows = [
            [str(one.subject), one.standing(candidate), gain_text(score, one.gains[candidate])]
            + [shown(score, found.value if (found := one.scores[n]) else None) for n in names]
            for one in [*findings[:_MAX_ROWS], verdicts.overall]
        ]
        head = [f"Test {score}", "Verdict", "Gain (95% interval)", *names]
        lines += [site_sentence(verdicts, candidate), "", Table(head, rows, left=2).text()]
        if (more := len(findings) - _MAX_ROWS) > 0:
            lines.append(f"{more} more gained at least as much; --json lists all.")
        lines.append("")
    return "\n".join([*lines, *withholding_note(verdicts)])


def closing_text(summary: Record) -> str:
    if not summary["scores"]:
        if any(cell.get("noised") for cell in summary["cells"]):
            return "No difference is measurable: every site's test scores are all privacy noise."
        return "No run has any scores."
    recorded = recorded_scores(summary)
    main, *others = (recorded[name] for name in summary["scores"])
    lines = ["", *idle_classifiers(summary["cells"])]
    lines += [f"Test {main} over the sites ({main.better} is better), as means over replicates."]
    if any(cell.get("noised") for cell in summary["cells"]):
        lines.append("They carry privacy noise, and leave out sites whose scores are nothing else.")
    for partition in dict.fromkeys(entry["partition"] for entry in summary["methods"]):
        rows = [_row(e, main, others) for e in summary["methods"] if e["partition"] == partition]
        lines += ["", Table.of(rows).text()]
        compared = [one for one in summary["comparisons"] if one["partition"] == partition]
        lines += [""] * bool(compared) + [
            f"  {one['method']} against {one['baseline']}: {one['verdict']}. {one['text']} "
            f"Mean: {change(one, main, 'mean')}. Worst tenth: {change(one, main, TAIL)}."
            for one in compared
        ]
    return "\n".join(lines)


def _row(entry: Record, main: Score, others: Sequence[Score]) -> Row:
    def cell(score: Score, statistic: str) -> str:
        return shown(score, ((entry["scores"] or {}).get(score.name) or {}).get(statistic))

    return {
        f"Partition {entry['partition']}": entry["method"],
        "Runs": str(entry["replicates"]),
        "Mean": cell(main, "mean"),
        "Worst tenth": cell(main, TAIL),
        "Worst": cell(main, "worst"),
        **{f"Mean {score}": cell(score, "mean") for score in others},
        **(cost_cells(entry) if entry["cost"] else {}),
    }


def cost_cells(entry: Record) -> Row:
    cost = entry["cost"]
    return {
        "Models": number(entry["models"], ".1f"),
        "Steps": f"{cost['steps']:,.0f}",
        "MB sent": f"{(cost['bytes_up'] + cost['bytes_down']) / 1e6:,.1f}",
    }
