"""A position in a log whose lines start with the runtime's timestamp.

Theory of operation. A runtime can resume a log only from a time, which it takes inclusively or rounds down, so some
lines come twice. Timestamps alone cannot tell those apart: many lines share one, and they can go backwards between
standard output and standard error. So a cursor is the highest timestamp seen, and the number of lines read since the
first one that had it. To resume, skip to that first line, and then skip that many lines.
"""

import re

from staygpu_exporter.model.readings import Cursor
from staygpu_exporter.text import stamp_ns


def cursor_after(block: str, before: Cursor) -> Cursor:
    lines = block.split("\n")
    latest = max(lines)  # times of one width sort as text
    if stamp_ns(latest) is None:
        latest = max(lines, key=lambda line: stamp_ns(line) or 0)
    stamp = stamp_ns(latest)
    if stamp is None or stamp <= before.stamp:
        return Cursor(before.stamp, before.repeats + block.count("\n"))
    return Cursor(stamp, block.count("\n", f"\n{block}".find(f"\n{latest.partition(' ')[0]}")))


class Divider:
    """Divides a stream that starts at or before a cursor into the lines up to it and those after it."""

    def __init__(self, cursor: Cursor) -> None:
        self._stamp, self._repeats_left = cursor.stamp, cursor.repeats
        self._reached = self._passed = False

    @property
    def missed_lines(self) -> bool:
        """The stream began after the cursor's own lines, so others may have gone with them."""
        return self._passed and self._repeats_left > 0

    def divide(self, block: str) -> tuple[str, str]:
        if self._passed:
            return "", block
        if not self._reached and cursor_after(block, Cursor()).stamp < self._stamp:
            return block, ""
        for line in re.finditer(r".*\n|.+", block):
            stamp = stamp_ns(line[0]) or 0
            self._reached |= stamp >= self._stamp
            if stamp > self._stamp or (self._reached and not self._repeats_left):
                self._passed = True
                return block[: line.start()], block[line.start() :]
            self._repeats_left -= self._reached and line[0].endswith("\n")
        return block, ""
