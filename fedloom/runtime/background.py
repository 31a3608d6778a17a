"""Runs a call that may never return, so that its caller can stop waiting."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")


def in_background(call: Callable[[], Result]) -> Future[Result]:
    """On a daemon thread, since an executor's would keep the process from ending."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:  # some of Flower's are no Exception
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
