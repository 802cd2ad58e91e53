"""Follows the log of one run, across broken connections, and hands on each line once.

Theory of operation. The runtime's bytes pass four stages: `Lines` joins them into whole lines, a `Divider` drops the
lines that an earlier connection delivered, the scanner turns the rest into facts, and the loop gets those as readings.

Two cursors are in play. The read cursor is where the next connection resumes. The counted cursor was saved by an
earlier sidecar: lines before it are read again to rebuild the state, but carry no cursor and so add to no counter.
The queue to the loop is bounded, so a large backlog slows this thread down and takes no more memory.
"""

import codecs
from collections.abc import Callable
from itertools import islice

from staygpu_exporter.backoff import pause_after
from staygpu_exporter.engines.catalog import scanner
from staygpu_exporter.logs.cursor import Divider, cursor_after
from staygpu_exporter.logs.lines import Lines
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.readings import Cursor, LogReading, LogStatus, Reading
from staygpu_exporter.runtimes import Runtime

_MOST_FACTS = 500  # in one reading, as a single line can hold many thousands


class Follower:
    def __init__(
        self, runtime: Runtime, container: Container, since: int, counted: Cursor, post: Callable[[Reading], None]
    ) -> None:
        self._runtime, self._post = runtime, post
        self.container = container  # its name can change within a run
        self._read = self._read_before = Cursor(since)
        self._counted = Divider(counted)
        self._has_backlog = self._stopped = False
        self._fruitless = 0  # connections in a row

    def stop(self) -> None:
        self._stopped = True

    def read(self) -> None:
        """Returns when the connection ends.

        The backlog comes by a request of its own, since a followed log does not say where the present begins.
        """
        if not self._has_backlog:
            self._stream(follow=False)
            self._has_backlog = True
            self._post(LogStatus(self.container.run))
        self._stream(follow=True)

    def next_pause(self) -> float:
        """Before the next connection. It doubles for as long as connections bring nothing new."""
        self._fruitless = 0 if self._read != self._read_before else self._fruitless + 1
        self._read_before = self._read
        return pause_after(self._fruitless + 1, first=0.5, longest=15)

    def _stream(self, *, follow: bool) -> None:
        """A line that a broken connection cut short is dropped here, and comes whole with the next one."""
        decoder, lines, seen = codecs.getincrementaldecoder("utf-8")("replace"), Lines(), Divider(self._read)
        mid_line = has_resumed = False
        for number, data in enumerate(self._runtime.log(self.container, self._read.stamp, follow=follow)):
            if self._stopped:
                return
            if follow and not number:
                self._post(LogStatus(self.container.run))
            for block in lines.feed(decoder.decode(data)):
                # The rest of an overlong line is a client's text. The space keeps it from being read as a timestamp.
                _, fresh = seen.divide(f" {block}" if mid_line else block)
                mid_line = not block.endswith("\n")
                if fresh and not has_resumed and seen.missed_lines:
                    self._post(LogStatus(self.container.run, missed_lines=True))
                if fresh:
                    has_resumed = True
                    self._hand_on(fresh)

    def _hand_on(self, block: str) -> None:
        self._read = cursor_after(block, self._read)
        old, new = self._counted.divide(block)
        for text, cursor in ((old, None), (new, self._read)):
            found = scanner(self.container.engine).scan(text)
            while entries := tuple(islice(found, _MOST_FACTS)):
                self._post(LogReading(self.container.run, entries, cursor))
