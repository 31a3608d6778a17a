"""The parent's side of a study: runs the cells that are left, and keeps the results current."""

from typing import Any

from fedloom.report.wording import counted
from fedloom_api.launcher.supervisor import supervise
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.plan import Study
from fedloom_api.studies.progress import Screen, Tracker
from fedloom_api.studies.results import write_results

HOW_TO_RESUME = "run the same command again to continue"


def run_study(study: Study, folder: StudyFolder, screen: Screen, debug: bool) -> None:
    """Leaves results.csv and summary.json, however it ends. Failed cells are tried again."""
    tracker = Tracker(folder, study.cells)
    errors: dict[int, str] = {}  # as the folder may hold them
    shown: set[str] = set()
    folder.remove_row_copies(study.cells)

    def hear(message: dict[str, Any]) -> None:
        match message:
            case {"workers": workers, "threads": threads}:
                tracker.workers = workers
                screen.say(f"Workers: {workers}. Threads each: {threads}.")
            case {"started": number}:
                tracker.start(number)
            case {"ended": number, "error": error, "storable": unquoted}:
                repeats = error in shown
                if error:
                    errors[number] = unquoted
                    shown.add(error)
                screen.say(tracker.end(number, "For a reason given above." if repeats else error))
                if not error:
                    write_results(study, folder, errors, "running")
        screen.show(tracker.state)

    screen.say(f"{counted(len(study.cells), 'run')}, of which {tracker.ended} finished earlier.")
    status = "failed"
    try:
        if tracker.ended < len(study.cells):
            write_results(study, folder, errors, "running")
            order = {"out": str(folder.path), "cells": [cell.model_dump() for cell in study.cells]}
            supervise("fedloom_api.studies.engine", order, hear, debug, HOW_TO_RESUME)
        status = "failed" if errors else "completed"
    except KeyboardInterrupt:
        status = "interrupted"
        raise
    finally:
        write_results(study, folder, errors, status)
