"""The sections that compare a study's methods on one partition."""

from collections.abc import Iterator

from fedloom.report import plots
from fedloom.report.page import Section
from fedloom.report.table import Table
from fedloom.report.wording import number
from fedloom.scores.job import recorded_scores
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.method_verdicts import TAIL
from fedloom_api.studies.site_scores import ScoredJob
from fedloom_api.studies.statistics import ALPHA
from fedloom_api.studies.text import Record, change, cost_cells
from server_app.outputs.curves import mean_curve, validation_curves
from server_app.outputs.estimates import Estimate
from server_app.report.text import gain_text, shown

_VERDICTS = ("helps", "fails", "unclear", "too few replicates")
_STATISTICS = {
    "mean": "Mean",
    "median": "Median",
    "p10": "{}th percentile",
    TAIL: "Worst tenth",
    "worst": "Worst site",
    "spread": "Spread",
}


class Partition:
    """What a study's summary holds on one partition, as far as it has scores."""

    def __init__(self, folder: StudyFolder, summary: Record, name: str) -> None:
        def own(key: str) -> list[Record]:
            return [one for one in summary[key] if one["partition"] == name and one.get("scores")]

        self.name, self.baseline = name, summary["baseline"]
        self.heterogeneity = summary["partitions"][name]
        recorded = recorded_scores(summary)
        self.scores = [recorded[score] for score in summary["scores"]]
        self.methods, self.comparisons = own("methods"), own("comparisons")
        names = [entry["method"] for entry in self.methods]
        self.cells = {m: [cell for cell in own("cells") if cell["method"] == m] for m in names}
        self.jobs = {
            method: [ScoredJob(folder.job(name, method, cell["replicate"])) for cell in cells]
            for method, cells in self.cells.items()
        }


def verdict(partition: Partition) -> Iterator[Section]:
    score = partition.scores[0]
    rows = [
        {
            f"Against {partition.baseline}": one["method"],
            "Verdict": f"{one['verdict'].capitalize()}. {one['text']}",
            "Average": change(one, score, "mean"),
            "Worst tenth": change(one, score, TAIL),
        }
        for one in sorted(partition.comparisons, key=lambda one: _VERDICTS.index(one["verdict"]))
    ]
    yield Section(
        "Verdict",
        "A method helps only if the worst-served tenth of the sites is clearly better off, and "
        f"the average is no worse. Both are by test {score}. A partition is one way of dividing "
        "the data among the sites, and a replicate is one repeat of the whole experiment.",
        table=Table.of(rows, left=4),
    )


def mean_and_tail(partition: Partition) -> Iterator[Section]:
    score = partition.scores[0]
    runs = {
        method: [(c["scores"][score.name]["mean"], c["scores"][score.name][TAIL]) for c in cells]
        for method, cells in partition.cells.items()
    }
    x, y = f"mean {score} of all sites", f"{score} of the worst tenth"
    yield Section(
        "The average against the worst served",
        f"Up and to the right is better. The dashed lines cross at {next(iter(runs))}. Small marks "
        "are single runs.",
        plots.clouds(runs, score, x, y),
    )


def spread_of_sites(partition: Partition) -> Iterator[Section]:
    for score in partition.scores:
        values, rows = {}, []
        for entry in partition.methods:
            if found := entry["scores"].get(score.name):
                method, worse = entry["method"], 10 if score.sign > 0 else 90
                sites = (s for job in partition.jobs[method] for s in job.summary["sites"].values())
                values[method] = [v for s in sites if (v := s["after"].get(score.name)) is not None]
                cells = {t.format(worse): shown(score, found[k]) for k, t in _STATISTICS.items()}
                rows.append({"Method": method, **cells, "Jain's index": number(found["jain"])})
        if rows:
            yield Section(
                f"Every site's {score}",
                f"{score.description} A dot is one site in one run, and the bar is their mean. The "
                "table has means over the runs. Jain's index is 1 when all sites fare alike, even "
                "if all fare badly.",
                plots.dots(values, score),
                Table.of(rows),
                folded=score != partition.scores[0],
            )


def composition(partition: Partition) -> Iterator[Section]:
    if not (measured := partition.heterogeneity):
        return
    job = next(iter(partition.jobs.values()))[0]
    noun = "label" if job.recipe.task.traits.labelled else "language"
    row = {
        f"{noun.title()}s": measured["classes"],
        f"Effective {noun}s per site": measured["effective_classes"],
        f"Share of {noun}s present": measured["classes_present"],
        f"{noun.title()} entropy": measured["label_entropy"],
        "Divergence": measured["divergence"],
        "Size spread": measured["size_spread"],
    }
    yield Section(
        "Who holds what",
        f"Training rows by site and {noun} in the first run, and means over all runs. Entropy is 1 "
        f"for a site with every {noun} in equal parts. Divergence is 0 for a site that mirrors the "
        "whole. Size spread is the sizes' standard deviation over their mean.",
        plots.shares(job.output.read_partition()["sites"]),
        Table(list(row), [[f"{value:.3g}" for value in row.values()]], left=0),
    )


def learning_curves(partition: Partition) -> Iterator[Section]:
    curves, at_once = [], len(plots.SERIES)
    for method, jobs in partition.jobs.items():
        sites = [c for job in jobs for c in validation_curves(job.recipe, job.records).values()]
        curves += [(method, mean_curve(sites))] * bool(sites)
    for start in range(0, len(curves), at_once):
        yield Section(
            f"Learning curves{', continued' * bool(start)}",
            "Validation loss, as a mean over sites and runs. A curve that still falls at its end "
            "would gain from more rounds.",
            plots.curves(dict(curves[start : start + at_once]), "validation loss"),
        )


def cost(partition: Partition) -> Iterator[Section]:
    rows = [
        {
            "Method": entry["method"],
            "Rounds": number(entry["rounds"], ",.0f"),
            "Training, s": number(entry["cost"]["train_seconds"], ",.0f"),
            **cost_cells(entry),
            "Epsilon": f"{entry['epsilon']:,.2f}" if entry["epsilon"] else "not private",
        }
        for entry in partition.methods
    ]
    privacy = (
        "Epsilon is the most that a site spent in one run; lower is more private. Scores carry "
        "privacy noise, unless the test rows are public. Every run spends anew, so the study as a "
        "whole has no such guarantee."
        if any(entry["epsilon"] for entry in partition.methods)
        else "No run was differentially private: rows stay at their sites, except in pooled "
        "training, but a model can memorise them."
    )
    text = f"Per run, summed over its sites; models are per site. {privacy}"
    yield Section("Cost and privacy", text, table=Table.of(rows))


def statistics(partition: Partition) -> Iterator[Section]:
    score = partition.scores[0]
    rows = [
        {
            "Method": f"{one['method']}, {_STATISTICS[name].lower()}",
            "Pairs": str(one["replicates"]),
            "Gain": "not measurable"
            if one.get("noised") and test["p_holm"] > ALPHA
            else gain_text(score, Estimate(test["gain"], test["interval"])),
            "Effect size": number(test["effect_size"], "+.2f"),
            "Wins": f"{test['win_rate']:.0%}",
            "p": f"{test['p']:.4f}",
            "Corrected p": f"{test['p_holm']:.4f}",
        }
        for one in partition.comparisons
        for name, test in one["scores"][score.name].items()
        if name in ("mean", TAIL)
    ]
    yield Section(
        "The statistics behind the verdict",
        f"Gains in {score} over {partition.baseline}, paired by replicate, with 95% bootstrap "
        "intervals. The test flips signs, and Holm's correction allows for the number of "
        "methods. Clear means a corrected p of 0.05 or less.",
        table=Table.of(rows),
        folded=True,
    )
