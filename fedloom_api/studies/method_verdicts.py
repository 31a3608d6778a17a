"""Judges each method against the baseline: it helps only if the tail rises and the mean holds."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Literal

from fedloom.report.wording import counted
from fedloom.scores import Score
from fedloom_api.studies.statistics import ALPHA, compare, holm, replicates_needed

Record = dict[str, Any]
Outcome = Literal["helps", "fails", "unclear", "too few replicates"]

TAIL = "worst_tenth"


def comparisons(cells: Sequence[Record], baseline: str, scores: Sequence[Score]) -> list[Record]:
    """One for each partition and other method. Its verdict goes by the first score."""
    runs: dict[str, dict[str, dict[int, Record]]] = defaultdict(lambda: defaultdict(dict))
    for cell in cells:
        mine = runs[cell["partition"]][cell["method"]]
        # A run that lost a site at the end would be spared that site's score.
        if cell["status"] == "completed" and cell["scores"] and not cell["sites_missing"]:
            mine[cell["replicate"]] = cell["scores"]
    found = []
    for partition, by_method in runs.items():
        base = by_method.pop(baseline)
        pairs = {
            method: [(mine[r], base[r]) for r in sorted(mine.keys() & base.keys())]
            for method, mine in by_method.items()
        }
        tests = {method: _tests(paired, scores) for method, paired in pairs.items() if paired}
        tests = {method: found for method, found in tests.items() if scores[0].name in found}
        _correct(tests)
        for method, by_score in tests.items():
            replicates, needed = len(pairs[method]), replicates_needed(len(tests))
            outcome, text = _verdict(by_score[scores[0].name], replicates, needed)
            found.append(
                {
                    "partition": partition,
                    "method": method,
                    "baseline": baseline,
                    "replicates": replicates,
                    "replicates_needed": needed,
                    "noised": any(c.get("noised") for c in cells if c["partition"] == partition),
                    "verdict": outcome,
                    "text": text,
                    "scores": by_score,
                }
            )
    return found


def _tests(pairs: Sequence[tuple[Record, Record]], scores: Sequence[Score]) -> dict[str, Record]:
    by_score = {}
    for score in scores:
        if not all(score.name in run for pair in pairs for run in pair):
            continue
        gains = {}
        for statistic in pairs[0][0][score.name]:
            sign = {"spread": -1, "jain": 1}.get(statistic, score.sign)
            values = [
                (mine[score.name][statistic], base[score.name][statistic]) for mine, base in pairs
            ]
            if not any(None in pair for pair in values):
                gains[statistic] = [sign * (mine - base) for mine, base in values]
        by_score[score.name] = compare(gains)
    return by_score


def _correct(tests: dict[str, dict[str, Record]]) -> None:
    """A family is all methods' tests of one statistic of one score, within one partition."""
    families: dict[tuple[str, str], dict[str, Record]] = defaultdict(dict)
    for method, by_score in tests.items():
        for score, by_statistic in by_score.items():
            for statistic, test in by_statistic.items():
                families[score, statistic][method] = test
    for family in families.values():
        for method, p in holm({method: test["p"] for method, test in family.items()}).items():
            family[method]["p_holm"] = p


def _verdict(tests: Record, replicates: int, needed: int) -> tuple[Outcome, str]:
    def clear_sign(statistic: str) -> int:
        test = tests[statistic]
        return 0 if test["p_holm"] > ALPHA else 1 if test["gain"] > 0 else -1

    if replicates < needed:
        have = counted(replicates, "replicate")
        return "too few replicates", f"With {have} nothing can be told from chance; run {needed}."
    match clear_sign("mean"), clear_sign(TAIL):
        case 1, -1:
            return "fails", "The average improves, but at the cost of the worst-served sites."
        case -1, 1:
            return "fails", "The worst-served sites gain, but at the cost of the average."
        case -1, _ if tests["spread"]["gain"] > 0:
            return "fails", "The sites are more equal only because they are worse off."
        case -1, _:
            return "fails", "The average site is worse off."
        case _, -1:
            return "fails", "The worst-served sites are worse off."
        case _, 1 if tests["mean"]["gain"] >= -1e-12:
            return "helps", "The worst-served sites are better off, and the average is no worse."
        case _, 1:
            return "unclear", "The worst-served sites gain, but the average may have suffered."
        case 1, _:
            return "unclear", "The average improves, but not clearly the worst-served sites."
        case _:
            return "unclear", "The differences could be chance."
