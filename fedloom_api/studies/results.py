"""Boils the cells' outputs down to a study's results.csv and summary.json."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from statistics import fmean
from typing import Any

from fedloom.report.spreadsheets import as_csv
from fedloom.scores.job import JobScores, definitions, recorded_scores
from fedloom.storage.files import write_atomically
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.method_verdicts import comparisons
from fedloom_api.studies.plan import Cell, Study
from fedloom_api.studies.statistics import describe, heterogeneity
from server_app.outputs.folder import FORMAT

Record = dict[str, Any]

_KEYS = ("method", "partition", "replicate", "site")
_AVERAGED = ("scores", "models", "rounds", "cost", "epsilon")


def write_results(
    study: Study, folder: StudyFolder, errors: Mapping[int, str], status: str
) -> None:
    done = {
        number: folder.job_of(cell).read_summary()
        for number, cell in enumerate(study.cells)
        if folder.is_finished(cell)
    }
    defined = [recorded_scores(job, study.cells[n].recipe).listed for n, job in done.items()]
    known = JobScores(list(dict.fromkeys(chain(*defined))))
    cells = [_cell(folder, c, done.get(n), known, errors.get(n)) for n, c in enumerate(study.cells)]
    rows = [_row(study.cells[n], *site) for n, job in done.items() for site in job["sites"].items()]
    names = known.in_order(name for cell in cells for name in cell.get("scores", ()))
    scores = [known[name] for name in names]
    baseline = study.cells[0].method
    write_atomically(folder.results, as_csv([*_KEYS, *names], rows))
    folder.write_summary(
        {
            "format": FORMAT,
            "study": study.name,
            "status": status,
            "baseline": baseline,
            "scores": names,
            **definitions(scores),
            "methods": _over_replicates(cells),
            "partitions": _partitions(cells),
            # Not while it runs: they take seconds, and stopping at a pleasing p would void them.
            "comparisons": [] if status == "running" else comparisons(cells, baseline, scores),
            "cells": cells,
        }
    )


def mean_of(records: Sequence[Any]) -> Any:
    """Of numbers, or key by key of tables of them. None where any one lacks the number."""
    if records and all(isinstance(record, dict) for record in records):
        keys = dict.fromkeys(key for record in records for key in record)
        return {key: mean_of([record.get(key) for record in records]) for key in keys}
    return fmean(records) if records and None not in records else None


def _row(cell: Cell, site: str, facts: Record) -> Record:
    return {
        **dict(zip(_KEYS, (cell.method, cell.partition, cell.replicate, site), strict=True)),
        **facts["after"],
        **{f"before_{score}": value for score, value in facts["before"].items()},
        **{f"{split}_rows": count for split, count in facts["rows"].items()},
        "steps": facts["steps"],
        "models": facts.get("models"),
        "epsilon": facts["epsilon"],
    }


def _cell(
    folder: StudyFolder, cell: Cell, job: Record | None, scores: JobScores, error: str | None
) -> Record:
    facts: Record = {
        **cell.model_dump(exclude={"recipe"}),
        "seed": cell.recipe.seed,
        "folder": str(folder.job_of(cell).path.relative_to(folder.path)),
        "status": "completed" if job else "failed" if error else "waiting",
    }
    record = folder.record(cell)
    if not job or not record:
        return facts | ({"error": error} if error else {})
    by_score = defaultdict(list)
    for site in job["sites"].values():
        for score, value in site["after"].items():
            if value is not None:
                by_score[score].append(value)
    spent = [site["privacy"]["job_epsilon"] for site in job["sites"].values() if site["privacy"]]
    return facts | {
        "hashes": {
            # It was compared all the same, but would undo a private job's guarantee.
            "partition": None if cell.recipe.privacy else record.partition_hash,
            "start": record.start_hash,
        },
        "rounds": job["rounds"],
        "seconds": None if cell.recipe.privacy else record.seconds,
        "cost": job["cost"],
        "models": mean_of([site.get("models") for site in job["sites"].values()]),
        "scores": {score: describe(values, scores[score]) for score, values in by_score.items()},
        "sites_missing": [
            name
            for name, site in job["sites"].items()
            if set(site["after"].values()) <= {None}
            and site["rows"].get("test") != 0
            and not site["noise"]["after"]  # which sites the noise drowns favours no method
        ],
        "noised": any(site["noise"]["after"] for site in job["sites"].values()),
        "has_learnt": (job.get("outcome") or {}).get("has_learnt"),
        "heterogeneity": heterogeneity(folder.job_of(cell).read_partition()["sites"]),
        "epsilon": max(spent) if spent else None,
        "warnings": job["warnings"],
    }


def _partitions(cells: Iterable[Record]) -> dict[str, Record | None]:
    """Each one's heterogeneity, as a mean over its replicates."""
    found: dict[str, dict[int, Record | None]] = {}
    for cell in cells:
        known = found.setdefault(cell["partition"], {})
        if cell["status"] == "completed":
            known[cell["replicate"]] = cell["heterogeneity"]
    return {name: mean_of(list(known.values())) for name, known in found.items()}


def _over_replicates(cells: Iterable[Record]) -> list[Record]:
    completed: dict[tuple[str, str], list[Record]] = {}
    for cell in cells:
        group = completed.setdefault((cell["partition"], cell["method"]), [])
        group += [cell] if cell["status"] == "completed" else []
    return [
        {"partition": partition, "method": method, "replicates": len(group)}
        | {k: mean_of([cell[k] for cell in group]) for k in _AVERAGED}
        for (partition, method), group in completed.items()
    ]
