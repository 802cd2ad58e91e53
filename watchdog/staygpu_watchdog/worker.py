"""Runs blocking work off the loop's thread, and hands each result back to that thread."""

import queue
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import structlog

from staygpu_exporter.events import SourceError
from staygpu_exporter.text import plain

_Result = TypeVar("_Result")

log = structlog.get_logger()


def in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()


class Worker:
    def __init__(self, wake: Callable[[], None], launch: Callable[[Callable[[], None]], None] = in_a_thread) -> None:
        self._wake, self._launch = wake, launch
        self._running: set[str] = set()
        self._done: queue.SimpleQueue[tuple[str, Callable[[Any, float], None], object]] = queue.SimpleQueue()

    def is_running(self, job: str) -> bool:
        return job in self._running

    def start(
        self, job: str, work: Callable[[], _Result], then: Callable[[_Result | SourceError, float], None]
    ) -> None:
        """Does nothing while a job of that name runs. `then` gets the result or the error, and the time."""

        def run() -> None:
            result: object
            try:
                result = work()
            except SourceError as error:
                result = error
            except Exception as error:
                log.exception("A step failed unexpectedly.", job=job)
                result = SourceError(plain(repr(error)))
            self._done.put((job, then, result))
            self._wake()

        if job not in self._running:
            self._running.add(job)
            self._launch(run)

    def collect(self, now: float) -> None:
        while not self._done.empty():
            job, then, result = self._done.get()
            self._running.discard(job)
            then(result, now)
