"""Checks on a folder that someone else has written, before a command acts on what it says."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from client_app.gate.errors import SiteError
from client_app.gate.policy import Policy
from client_app.gate.site_file import FILE_NAME, SiteFile
from fedloom.errors import InputError
from fedloom.recipe import TaskSettings
from fedloom.recipe.task_kinds import NO_MODEL


def require_no_code_from(folder: Path, task: TaskSettings) -> None:
    """A result may name a task of the user's own, but may not bring that code along."""
    source = Path(task.kind.rpartition(":")[0])
    if source.suffix == ".py" and source.resolve().is_relative_to(folder.resolve()):
        raise InputError(
            f"{folder} names code of its own as its task: {source}. If you trust it, move that "
            "file out of the folder, and correct task.kind."
        )


def require_allowed(site: SiteFile, task: TaskSettings, models: Iterable[str]) -> None:
    policy = Policy(site)
    with _or_else(f"allow.tasks in {FILE_NAME} does not list the job's task {task.kind!r}."):
        policy.require_task(task)
    for name in sorted(set(models) - {NO_MODEL}):
        with _or_else(f"allow.models in {FILE_NAME} does not list {name!r}, which this needs."):
            policy.require_model(name)


@contextmanager
def _or_else(message: str) -> Iterator[None]:
    try:
        yield
    except SiteError:
        raise InputError(message) from None
