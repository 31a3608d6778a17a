"""fedloom study STUDY.toml"""

import errno
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager

from fedloom.errors import JobError
from fedloom.report.wording import printable
from fedloom.runtime.extras import extras_in_simulation, require_extras
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.plan import load_study
from fedloom_api.studies.progress import open_screen
from fedloom_api.studies.report.page import write_study_report
from fedloom_api.studies.runner import HOW_TO_RESUME, run_study
from fedloom_api.studies.text import closing_text


def run(arguments: Namespace) -> None:
    study = load_study(arguments.study, arguments.set, arguments.replicates)
    require_extras("This study", *(e for c in study.cells for e in extras_in_simulation(c.recipe)))
    folder = StudyFolder(arguments.out)
    with folder.claimed(), _explaining_a_full_disk(folder):
        folder.require_unchanged(study.cells)
        try:
            with open_screen(live=not arguments.debug) as screen:
                run_study(study, folder, screen, arguments.debug)
        except KeyboardInterrupt:
            print(f"Interrupted. Finished rounds are saved; {HOW_TO_RESUME}.", file=sys.stderr)
            raise
        summary = folder.read_summary()
        print(printable(f"{closing_text(summary)}\n\nResults: {folder.results}"), flush=True)
        write_study_report(folder)
    print(printable(f"Report:  {folder.report}"))
    if failed := sum(cell["status"] == "failed" for cell in summary["cells"]):
        raise JobError(
            f"{failed} of {len(study.cells)} runs failed; summary.json says why. The same command "
            "tries them again."
        )


@contextmanager
def _explaining_a_full_disk(folder: StudyFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise JobError(
            f"There is no room left in {folder.path}. Finished rounds are saved; make room, and "
            f"{HOW_TO_RESUME}."
        ) from error
