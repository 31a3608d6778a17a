"""What a run says, as JSON lines: down a pipe on this machine, or into a coordinator's file.

A line is a progress event, a study's news of a cell, or one of:
  {"claimed": true}           the input is sound, and the job's folder is this run's
  {"saved": true}             a round is safe
  {"examples": "…"}           test rows with their answers; only down a pipe
  {"exit": N, "error": "…"}   the end
  {"resumed_as": RUN_ID}      the end, as the job goes on in another run
"""

import fcntl
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from fedloom.errors import FedloomError, InputError, JobError, first_line, storable
from fedloom.storage.files import try_lock
from server_app.rounds.progress import Event, Watcher

Line = dict[str, Any]


@dataclass(frozen=True)
class Writer:
    file: IO[bytes]  # unbuffered

    def write(self, line: Line) -> None:
        self.file.write(json.dumps(line).encode() + b"\n")

    def show(self, event: Event) -> None:
        self.write(asdict(event))


def follow(lines: Iterable[Line], watcher: Watcher | None) -> Iterator[Line]:
    """Shows the events and yields the other lines, until the run completes. Raises its error."""
    for line in lines:
        match line:
            case {"exit": 0}:
                return
            case {"exit": status, "error": text}:
                kind = InputError if status == InputError.exit_status else JobError
                raise kind(text, line.get("storable"))
            case {"kind": _} if watcher:
                watcher(Event(**line))
            case _:
                yield line


@contextmanager
def if_interrupted(advice: str) -> Iterator[None]:
    """A command prints the advice after Ctrl-C, and a notebook shows it below the traceback."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(advice)
        raise


def end_line(error: BaseException) -> Line:
    is_ours = isinstance(error, FedloomError)
    text = str(error) if is_ours else f"{type(error).__name__}: {first_line(error)}"
    return {"exit": getattr(error, "exit_status", 1), "error": text, "storable": storable(error)}


def parse_lines(text: bytes) -> list[Line]:
    """Leaves out a line that a crash or a full disk cut short."""
    lines = []
    for line in text.split(b"\n")[:-1]:
        try:
            lines.append(json.loads(line))
        except ValueError:
            continue
    return lines


def is_end(line: Line) -> bool:
    return "exit" in line or "resumed_as" in line


class RunLog:
    def __init__(self, folder: Path, run: int) -> None:
        self.path = folder / f"{run}.jsonl"

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        """Holds a lock that dies with the process, which is how a crash is noticed at once."""
        draft = self.path.with_suffix(".draft")
        with draft.open("ab", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            draft.replace(self.path)  # so that it is never seen unlocked before it has begun
            yield Writer(file)

    def is_being_written(self) -> bool:
        with self.path.open("rb") as file:
            return not try_lock(file.fileno(), shared=True)

    def lines(self) -> list[Line]:
        return parse_lines(self.path.read_bytes())

    def append(self, line: Line) -> None:
        """For a run whose ServerApp is gone."""
        with self.path.open("ab") as file:
            file.write(b"\n" + json.dumps(line).encode() + b"\n")
