"""The parent's side: starts the engine, relays its events, and leaves no process behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from fedloom.errors import FedloomError, JobError, storable
from fedloom.recipe import Recipe
from fedloom.runtime.code_identity import SOURCE_ROOT
from fedloom.runtime.environment import isolated_environment
from fedloom.runtime.extras import extras_in_simulation, require_extras
from fedloom_api.launcher.processes import end_session
from server_app.outputs.folder import OutputFolder
from server_app.outputs.run_log import Line, follow
from server_app.rounds.progress import Watcher

_ENGINE = "fedloom_api.launcher.engine"
_LOG_LINES_SHOWN = 15
_MAX_TEMP_PATH = 20  # Ray's sockets go below it, and a socket's path holds about 100 bytes


def simulate(recipe: Recipe, out: Path, resume: bool, watcher: Watcher, debug: bool) -> None:
    """Returns when the job has completed, and raises otherwise."""
    require_extras("Simulating this recipe", *extras_in_simulation(recipe))
    order = {"recipe": recipe.model_dump(), "out": str(out), "resume": resume}
    claimed = False
    try:
        with supervise(_ENGINE, order, debug, "continue with --resume") as log:
            for line in follow(log, watcher):
                claimed |= "claimed" in line
    except BaseException as error:
        if claimed:
            _record_end(OutputFolder(out), error)
        raise


@contextmanager
def supervise(
    module: str, order: Mapping[str, object], debug: bool, how_to_resume: str
) -> Iterator[Iterator[Line]]:
    """Runs the engine in `module` for as long as the block lasts, and yields its run log."""
    parent = tempfile.gettempdir()
    parent = parent if len(parent) <= _MAX_TEMP_PATH else "/tmp"
    with (
        tempfile.TemporaryDirectory(
            prefix="fl-", dir=parent, ignore_cleanup_errors=True
        ) as scratch,
        _engine(module, Path(scratch), order, debug) as pipe,
    ):
        yield _lines(pipe, Path(scratch, "engine.log"), how_to_resume)


@contextmanager
def _engine(
    module: str, scratch: Path, order: Mapping[str, object], debug: bool
) -> Iterator[IO[str]]:
    environment = isolated_environment(scratch)
    inherited = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    search_path = [SOURCE_ROOT, *(Path(entry).absolute() for entry in inherited)]
    environment["PYTHONPATH"] = os.pathsep.join(map(str, search_path))
    reading, writing = os.pipe()
    with (scratch / "engine.log").open("w") as log, _signals(signal.default_int_handler):
        engine = subprocess.Popen(
            [sys.executable, "-m", module, str(writing)],
            cwd=scratch,  # Ray's workers import from here first, so it must hold no code
            env=environment,
            stdin=subprocess.PIPE,
            stdout=sys.stderr if debug else log,
            stderr=subprocess.STDOUT,
            pass_fds=[writing],
            start_new_session=True,
        )
        os.close(writing)
        assert engine.stdin is not None
        try:
            engine.stdin.write(json.dumps(order).encode() + b"\n")
            engine.stdin.flush()
            with os.fdopen(reading, encoding="utf-8") as events:
                yield events
        finally:
            with _signals(signal.SIG_IGN):  # a second Ctrl-C must not cut the clean-up short
                end_session(engine.pid)
                engine.wait()
                with suppress(BrokenPipeError):
                    engine.stdin.close()


@contextmanager
def _signals(handler: "signal._HANDLER") -> Iterator[None]:
    """Handles every polite request to stop in one way. Under nohup, a hang-up stays ignored."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)
    if threading.current_thread() is not threading.main_thread():
        numbers = []  # Python lets no other thread set a handler
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


def _record_end(output: OutputFolder, error: BaseException) -> None:
    """Corrects a summary that the engine had no chance to move on from "running"."""
    with suppress(OSError, FedloomError):
        if output.read_summary()["status"] != "running":
            return
        if isinstance(error, KeyboardInterrupt):
            output.note_end("interrupted")
        else:
            output.note_end("failed", storable(error))


def _lines(pipe: IO[str], output: Path, how_to_resume: str) -> Iterator[Line]:
    """An engine says how it has ended, so the pipe's end means that it was killed."""
    yield from (json.loads(line) for line in pipe if line.endswith("\n"))
    last = output.read_text(errors="replace").strip().splitlines()[-_LOG_LINES_SHOWN:]
    text = (
        "The simulation engine ended suddenly, perhaps for lack of memory. Finished rounds are "
        f"saved; {how_to_resume}."
    )
    raise JobError(text + ("\nIts last words:\n  " + "\n  ".join(last) if last else ""), text)
