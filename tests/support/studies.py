"""Runs `fedloom study` without Ray: the real command and worker, one cell after another."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import tomli_w

from fedloom_api.studies import worker
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.plan import Cell
from fedloom_cli.main import main


def save_study(path, recipe, **content):
    path.write_text(tomli_w.dumps({"recipe": str(recipe), "replicates": 1} | content))
    return path


def run_study(path, out, *options, report=False):
    """Returns the exit status, and the cells that were run. Plots take longer than tiny cells."""
    ran = []

    @contextmanager
    def supervise(module, order, debug, how_to_resume):
        yield run_log(order)

    def run_log(order):
        for number, values in enumerate(order["cells"]):
            cell = Cell.model_validate(values)
            if not StudyFolder(Path(order["out"])).is_finished(cell):
                ran.append((cell.method, cell.replicate))
                yield {"started": number}
                yield {"ended": number, "failure": worker.attempt(order["out"], values)}

    with (
        mock.patch("fedloom_api.studies.runner.supervise", supervise),
        mock.patch("fedloom_api.studies.runner.write_report") as skipped,
    ):
        status = main(["study", str(path), f"--out={out}", *options])
    if report:
        assert skipped.called
        assert main(["report", str(out)]) == 0
    return status, ran


def summary_of(out):
    return json.loads((out / "summary.json").read_text())
