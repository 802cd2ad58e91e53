"""Follows the log of one run, across broken connections, and hands on each line once."""

import codecs
import threading
from collections.abc import Callable

from staygpu_exporter.engines import scanner
from staygpu_exporter.events import Container, Event, LogRead, LogState, NotFoundError, SourceError
from staygpu_exporter.logs.cursor import Cursor, Divider
from staygpu_exporter.logs.lines import Lines
from staygpu_exporter.sources.protocols import Runtime

_LONGEST_PAUSE = 15


class Follower:
    def __init__(
        self,
        runtime: Runtime,
        container: Container,
        counted: Cursor,
        post: Callable[[Event], None],
        on_end: Callable[[], None],
    ) -> None:
        self._runtime, self._container, self._post, self._on_end = runtime, container, post, on_end
        self._read = Cursor(container.log_since)
        self._counted = Divider(counted)
        self._state: LogState | None = None
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()

    def run(self) -> None:
        """The backlog comes by a request of its own, since a followed log does not say where the present begins."""
        has_backlog, pause = False, 0.0
        while not self._stopped.wait(pause):
            before = self._read
            try:
                self._stream(follow=has_backlog)
                self._report(None)
                if not has_backlog:
                    has_backlog, pause = True, 0
                    continue
            except NotFoundError:
                pass
            except SourceError as error:
                self._report(str(error))
            self._on_end()
            pause = 0.5 if self._read != before else min(max(pause * 2, 0.5), _LONGEST_PAUSE)

    def _report(self, problem: str | None) -> None:
        state = LogState(self._container.name, self._container.run, problem)
        if state != self._state:
            self._state = state
            self._post(state)

    def _stream(self, *, follow: bool) -> None:
        """A line that a broken connection cut short is dropped here, and comes whole with the next one."""
        decoder, lines, seen = codecs.getincrementaldecoder("utf-8")("replace"), Lines(), Divider(self._read)
        mid_line = False
        for data in self._runtime.log(self._container, self._read.stamp, follow=follow):
            if self._stopped.is_set():
                return
            if follow:
                self._report(None)
            for block in lines.feed(decoder.decode(data)):
                # The rest of an overlong line is the client's text, and must not pass for a time.
                _, fresh = seen.divide(f" {block}" if mid_line else block)
                mid_line = not block.endswith("\n")
                if fresh:
                    self._hand_on(fresh)

    def _hand_on(self, block: str) -> None:
        self._read = self._read.after(block)
        old, new = self._counted.divide(block)
        for text, cursor in ((old, None), (new, self._read)):
            if records := tuple(scanner().scan(text)):
                self._post(LogRead(self._container.name, self._container.run, records, cursor))
