"""Results and verdicts in plain words and small tables, for the terminal and the report."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from fedloom.report.wording import counted
from fedloom_api.studies.method_verdicts import TAIL
from fedloom_api.studies.paired import ALPHA
from fedloom_api.studies.site_verdicts import GUESS, START, Finding, SiteVerdicts, tally
from server_app.outputs.estimates import Estimate, direction, is_within_noise
from server_app.report.text import aligned, number

Record = dict[str, Any]

_MAX_ROWS = 25


def amount(difference: float, score: str) -> str:
    """The size of a difference, as people say it."""
    size = abs(difference)
    return f"{size:.3f}" if direction(score) < 0 else f"{100 * size:.1f} points"


def with_interval(estimate: Estimate | None, sign: str = "") -> str:
    if estimate is None:
        return "n/a"
    if estimate.interval is None:
        return f"{estimate.value:{sign}.3f}"
    low, high = estimate.interval
    return f"{estimate.value:{sign}.3f} ({low:{sign}.3f} to {high:{sign}.3f})"


def gain_text(gained: Estimate | None) -> str:
    if gained and gained.interval and is_within_noise(gained):
        return "not measurable ({:+.3f} to {:+.3f})".format(*gained.interval)
    return with_interval(gained, "+")


def change(comparison: Record, score: str, statistic: str) -> str:
    test = comparison["scores"][score][statistic]
    is_clear, gain = test["p_holm"] <= ALPHA, test["gain"]
    if comparison.get("noised") and not is_clear:
        return "not measurable"
    if not gain:
        return "the same"
    doubt = "" if is_clear else " (could be chance)"
    return f"{amount(gain, score)} {'worse' if gain < 0 else 'better'}{doubt}"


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


def method_sentence(one: Record, score: str) -> str:
    return (
        f"{one['method']} against {one['baseline']}: {one['verdict']}. {one['text']} "
        f"Mean: {change(one, score, 'mean')}. Worst tenth: {change(one, score, TAIL)}."
    )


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
    for candidate in verdicts.candidates:
        floor = GUESS if GUESS in verdicts.roles else START
        shown = list(dict.fromkeys([floor, verdicts.baseline, candidate]))
        findings = worst_first(verdicts.findings, candidate)
        rows = [
            [
                str(finding.subject),
                finding.standing(candidate),
                gain_text(finding.gains[candidate]),
                *(number(s.value if (s := finding.scores[name]) else None) for name in shown),
            ]
            for finding in [*findings[:_MAX_ROWS], verdicts.overall]
        ]
        head = [f"Test {verdicts.score}", "verdict", "gain (95% interval)", *shown]
        lines += [site_sentence(verdicts, candidate), "", *aligned([head, *rows], left=2, gap=2)]
        if (more := len(findings) - _MAX_ROWS) > 0:
            lines.append(f"{more} more gained at least as much; --json lists all.")
        lines.append("")
    return "\n".join([*lines, *withholding_note(verdicts)])


def closing_text(summary: Record) -> str:
    if not summary["scores"]:
        if any(cell.get("noised") for cell in summary["cells"]):
            return "No difference is measurable: every site's test scores are all privacy noise."
        return "No run has any scores."
    main, *others = summary["scores"]
    better = "higher" if direction(main) > 0 else "lower"
    lines = ["", *idle_classifiers(summary["cells"])]
    lines += [f"Test {main} over the sites ({better} is better), as means over replicates."]
    if any(cell.get("noised") for cell in summary["cells"]):
        lines.append("They carry privacy noise, and leave out sites whose scores are nothing else.")
    for partition in dict.fromkeys(entry["partition"] for entry in summary["methods"]):
        head = [partition, "runs", "mean", "worst tenth", "worst", *others]
        rows = [_row(e, main, others) for e in summary["methods"] if e["partition"] == partition]
        lines += ["", *aligned([[*head, "models", "steps", "MB sent"], *rows], gap=2)]
        compared = [one for one in summary["comparisons"] if one["partition"] == partition]
        lines += [""] * bool(compared) + [f"  {method_sentence(one, main)}" for one in compared]
    return "\n".join(lines)


def _row(entry: Record, main: str, others: Sequence[str]) -> list[str]:
    def score(name: str, statistic: str) -> str:
        return number(((entry["scores"] or {}).get(name) or {}).get(statistic))

    cost = entry["cost"]
    return [
        entry["method"],
        str(entry["replicates"]),
        *(score(main, statistic) for statistic in ("mean", "worst_tenth", "worst")),
        *(score(name, "mean") for name in others),
        "n/a" if entry["models"] is None else f"{entry['models']:.1f}",
        f"{cost['steps']:,.0f}" if cost else "n/a",
        f"{(cost['bytes_up'] + cost['bytes_down']) / 1e6:,.1f}" if cost else "n/a",
    ]
