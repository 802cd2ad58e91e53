"""The one runner of background jobs.

A job is blocking work on a thread of its own. It shares nothing with the loop: its result, and whatever it posts on
the way, come back as callbacks that the loop's thread runs. Any exception becomes the job's result.
"""

import queue
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import structlog

from staygpu_exporter.clock import Clock
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.text import plain

_ROOM = 8  # a full queue makes jobs wait, which bounds the memory that a log's backlog takes
_LONGEST_BATCH = 0.1

_Result = TypeVar("_Result")
Key = tuple[Hashable, ...]  # the kind of job, and then whom it is for
Launch = Callable[[Key, Callable[[], None]], None]

log = structlog.get_logger()


def in_a_thread(key: Key, run: Callable[[], None]) -> None:
    threading.Thread(target=run, name=str(key[0]), daemon=True).start()


class Jobs:
    def __init__(self, clock: Clock, launch: Launch = in_a_thread, room: int = _ROOM) -> None:
        self.clock, self._launch = clock, launch
        self._running: set[Key] = set()
        self._callbacks: queue.Queue[Callable[[], None]] = queue.Queue(room)
        self._next: Callable[[], None] | None = None
        self._logged: set[tuple[Hashable, type]] = set()

    def is_running(self, *key: Hashable) -> bool:
        """That job or, for the start of a key, any such."""
        return key in self._running or any(each[: len(key)] == key for each in self._running)

    def start(self, key: Key, work: Callable[[], _Result], then: Callable[[_Result | SourceError], None]) -> None:
        """Does nothing while a job with that key runs."""

        def finish(result: _Result | SourceError) -> None:
            self._running.discard(key)
            then(result)

        if key not in self._running:
            self._launch(key, lambda: self.post(partial(finish, self._result_of(key, work))))
            self._running.add(key)

    def post(self, callback: Callable[[], None]) -> None:
        """For a job's thread: has the loop's thread make this call."""
        self._callbacks.put(callback)

    def wait(self, timeout: float) -> bool:
        """Returns True as soon as a job has something to hand over."""
        with suppress(queue.Empty):
            self._next = self._next or self._callbacks.get(timeout=max(timeout, 0))
        return self._next is not None

    def collect(self) -> None:
        """Runs the callbacks that are waiting, but for no longer than would delay a decision."""
        deadline = time.monotonic() + _LONGEST_BATCH
        while time.monotonic() < deadline:
            self.wait(0)
            callback, self._next = self._next, None
            if callback is None:
                return
            callback()

    def gather(self, seconds: float, *, until_a_job_ends: bool) -> None:
        """Runs the callbacks as they come, for that long."""
        deadline, running = time.monotonic() + seconds, len(self._running)
        while (left := deadline - time.monotonic()) > 0 and not (until_a_job_ends and len(self._running) < running):
            self.wait(left)
            self.collect()

    def _result_of(self, key: Key, work: Callable[[], _Result]) -> _Result | SourceError:
        try:
            return work()
        except SourceError as error:
            return type(error)(*error.args)  # without its traceback, whose frames hold the job's buffers
        except Exception as error:
            if (key[0], type(error)) not in self._logged:
                self._logged.add((key[0], type(error)))
                log.exception("A background job failed unexpectedly. This is a bug in staygpu.", job=key[0])
            return SourceError(f"staygpu failed unexpectedly with {plain(repr(error))}")
