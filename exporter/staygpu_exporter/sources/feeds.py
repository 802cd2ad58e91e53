"""The threads that wait on sources. They share nothing with the monitor but one bounded queue of events."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import structlog

from staygpu_exporter.events import Container, Event, Listed, Reconfigured, RunId, SourceError
from staygpu_exporter.logs.cursor import Cursor
from staygpu_exporter.sources.follower import Follower
from staygpu_exporter.sources.protocols import Connect, Host, Runtime
from staygpu_exporter.sources.questions import Questions

_QUEUE_LENGTH = 32  # a full queue slows the followers down, and so bounds the memory that a backlog takes
_CALM_LISTING = 30.0
_LONGEST_BATCH = 0.1

log = structlog.get_logger()


class Feeds:
    def __init__(self, runtime: Runtime, host: Host, connect: Connect, interval: float) -> None:
        self._runtime, self._host, self._connect, self._interval = runtime, host, connect, interval
        self._events: queue.Queue[Event] = queue.Queue(_QUEUE_LENGTH)
        self._list_now, self._read_now, self._closed = threading.Event(), threading.Event(), threading.Event()
        self._followers: dict[RunId, Follower] = {}
        self._questions: dict[RunId, Questions] = {}
        self._container_ids: frozenset[str] = frozenset()
        self._close_watch = self._hears_changes = False

    def start(self) -> None:
        for feed in (self._list, self._hear_changes, self._read_host):
            self._keep_running(feed)

    def close(self) -> None:
        self._closed.set()
        self.follow([])
        self._host.close()

    def take(self, timeout: float) -> Iterator[Event]:
        """The first event to come, and those that follow it without a wait."""
        with suppress(queue.Empty):
            yield self._events.get(timeout=timeout)
            deadline = time.monotonic() + _LONGEST_BATCH
            while time.monotonic() < deadline:
                yield self._events.get_nowait()

    def wake(self) -> None:
        with suppress(queue.Full):
            self._events.put_nowait(Event())

    def watch_closely(self, closely: bool) -> None:
        if closely and not self._close_watch:
            self._list_now.set()
        self._close_watch = closely

    def read_host_soon(self) -> None:
        self._read_now.set()

    def follow(self, watched: Iterable[tuple[Container, Cursor]]) -> None:
        """From now on, follow these containers and no others."""
        before, self._followers = self._followers, {}
        asked, self._questions = self._questions, {}
        ids = set()
        for container, counted in watched:
            run = container.run
            ids.add(container.id)
            self._questions[run] = asked.get(run) or Questions(self._runtime, self._host, self._connect)
            if run in before:
                self._followers[run] = before.pop(run)
            elif container.running and container.engine:
                self._followers[run] = Follower(self._runtime, container, counted, self._events.put, self._list_now.set)
                _start_thread(self._followers[run].run)
        for follower in before.values():
            follower.stop()
        if ids != self._container_ids:
            self._container_ids = frozenset(ids)
            self._read_now.set()

    def probe(self, container: Container, suspicions: int) -> None:
        questions = self._questions[container.run]
        self._ask(lambda: [questions.probe(container, suspicions)])

    def poll(self, container: Container) -> None:
        questions = self._questions[container.run]
        self._ask(lambda: [questions.poll(container)])

    def sample(self, container: Container) -> None:
        questions = self._questions[container.run]
        self._ask(lambda: questions.sample(container))

    def _ask(self, question: Callable[[], Iterable[Event]]) -> None:
        def post_answers() -> None:
            for event in question():
                self._events.put(event)

        _start_thread(post_answers)

    def _keep_running(self, feed: Callable[[], None]) -> None:
        def repeat() -> None:
            while not self._closed.is_set():
                feed()

        _start_thread(repeat)

    def _list(self) -> None:
        self._list_now.clear()
        at = time.time()
        try:
            listed = replace(self._runtime.containers(), at=at)
        except SourceError as error:
            listed = Listed(at=at, problem=str(error))
        self._events.put(listed)
        # A running container's log ends when it stops, so only a start needs events or frequent looks.
        told_of_changes = self._hears_changes or (self._followers and all(c.running for c in listed.watched))
        calm = told_of_changes and not listed.problem
        time.sleep(0.1)
        self._list_now.wait(0.4 if self._close_watch and not listed.problem else _CALM_LISTING if calm else 2)

    def _hear_changes(self) -> None:
        with suppress(SourceError):
            for event in self._runtime.changes():
                self._hears_changes = True
                if isinstance(event, Reconfigured):
                    self._events.put(event)
                self._list_now.set()
        heard, self._hears_changes = self._hears_changes, False
        if heard:
            self._list_now.set()
        self._closed.wait(1 if heard else 10)

    def _read_host(self) -> None:
        self._read_now.clear()
        self._events.put(self._host.read(self._container_ids))
        pause = min(self._interval, 0.25)
        time.sleep(pause)
        self._read_now.wait(self._interval - pause)


def _start_thread(work: Callable[[], None]) -> None:
    def guarded() -> None:
        while True:
            try:
                return work()
            except Exception:
                log.exception("A source failed unexpectedly, and will be tried again.")
                time.sleep(15)

    threading.Thread(target=guarded, daemon=True).start()
