"""Follows a running study: a line for each cell that ends, and the time left."""

import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean, median

from fedloom.errors import InputError
from fedloom.recipe.loading import load_recipe
from fedloom_api.studies.folder import StudyFolder
from fedloom_api.studies.plan import Cell
from server_app.outputs.run_log import Line
from server_app.rounds.progress import time_left


class Tracker:
    def __init__(self, folder: StudyFolder, cells: Sequence[Cell]) -> None:
        self.errors: dict[int, str] = {}  # as the folder may hold them
        self._shown: set[str] = set()
        self._workers = 1
        self._folder = folder
        self._cells = cells
        self._left = {n for n, cell in enumerate(cells) if not folder.is_finished(cell)}
        self._running: dict[int, tuple[float, int]] = {}  # since when, and from which round
        self._durations: dict[str, list[float]] = defaultdict(list)
        for cell in cells:
            self._note_duration(cell)

    @property
    def ended(self) -> int:
        return len(self._cells) - len(self._left)

    def hear(self, line: Line) -> str | None:
        """Returns a sentence about the cell that has ended, if one has."""
        match line:
            case {"workers": workers}:
                self._workers = workers
            case {"started": number}:
                self._running[number] = time.monotonic(), self._rounds(self._cells[number])
            case {"ended": number, "failure": failure}:
                return self._end(number, failure)
        return None

    def _end(self, number: int, failure: Line | None) -> str:
        cell, now = self._cells[number], time.monotonic()
        self._left.remove(number)
        self._note_duration(cell)
        since, _ = self._running.pop(number, (now, 0))
        head = f"[{self.ended}/{len(self._cells)}] {cell}:"
        if failure is None:
            left = self._time_left()
            return f"{head} done in {now - since:.0f} s{left and f' ({left})'}"
        self.errors[number] = failure["storable"]
        reason = (
            "For a reason given above." if failure["error"] in self._shown else failure["error"]
        )
        self._shown.add(failure["error"])
        return f"{head} FAILED. {reason}"

    def state(self) -> str:
        head = f"{self.ended} of {len(self._cells)} runs have ended"
        lines = [f"{head}, {left}" if (left := self._time_left()) else head]
        for cell in (self._cells[number] for number in self._running):
            lines.append(f"  {cell}: {self._rounds(cell)} of {self._cap(cell)} rounds")
        return "\n".join(lines)

    def _time_left(self) -> str:
        """Methods differ in cost, so each is judged by its own runs as soon as it has any."""
        known = {method: median(seconds) for method, seconds in self._durations.items()}
        remaining = {}
        for number, (since, first) in self._running.items():
            cell, spent = self._cells[number], time.monotonic() - since
            done, cap = self._rounds(cell), self._cap(cell)
            if cell.method not in known and done > first:
                known[cell.method] = cap * spent / (done - first)
            remaining[number] = max(0.0, 1 - done / cap)
        if not known or not self._left:
            return ""
        usual = fmean(known.values())
        work = [remaining.get(n, 1) * known.get(self._cells[n].method, usual) for n in self._left]
        return time_left(max(sum(work) / self._workers, *work))

    def _cap(self, cell: Cell) -> int:
        with suppress(InputError):  # its job has not yet chosen what the recipe leaves out
            return load_recipe(self._folder.job_of(cell).recipe).method.rounds
        return cell.recipe.method.rounds

    def _rounds(self, cell: Cell) -> int:
        with suppress(InputError):  # it has not begun
            return int(self._folder.job_of(cell).read_summary()["rounds"])
        return 0

    def _note_duration(self, cell: Cell) -> None:
        if (record := self._folder.record(cell)) and record.seconds:
            self._durations[cell.method].append(record.seconds)
