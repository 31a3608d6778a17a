"""Starts a ServerApp for each run, in place of Flower's executor, which needs a port."""

import math
import signal
import time
from collections.abc import Mapping

from fedloom.flower.internals import TOKEN_VARIABLE, Tasks
from fedloom_api.daemons.children import Child, flower_command
from fedloom_api.daemons.service import SILENCE_SECONDS, Service

_POLL_SECONDS = 1


class Executor:
    def __init__(self, service: Service, settings: Mapping[str, str]) -> None:
        self._service = service
        self._settings = settings
        self._tasks = Tasks(service.socket)
        self._apps: list[Child] = []
        self._answered_at = -math.inf

    @property
    def is_answered(self) -> bool:
        return time.monotonic() - self._answered_at < SILENCE_SECONDS

    def look(self) -> None:
        """A ServerApp that dies is not started again: `JobResumer` resumes its job in a new run."""
        for app in [app for app in self._apps if not app.running]:
            app.stop()
            self._apps.remove(app)
        if time.monotonic() - self._answered_at < _POLL_SECONDS:
            return
        token = self._tasks.acquire()
        self._answered_at = time.monotonic()
        if token:
            command = flower_command("flwr-serverapp", self._service.socket)
            settings = {**self._settings, TOKEN_VARIABLE: token}
            self._apps.append(Child("The ServerApp", command, self._service.folder, settings))
            self._apps[-1].start()

    def close(self) -> None:
        for app in self._apps:
            app.send(signal.SIGKILL)  # so that its job counts as cut off, and is resumed
            app.stop()
        self._tasks.close()
