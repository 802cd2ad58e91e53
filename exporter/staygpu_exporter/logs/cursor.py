"""A place in a log whose lines start with the runtime's time.

A runtime resumes a log from a time, inclusively or rounded down, so lines repeat. Times can also go backwards
between standard output and standard error, so the place is the latest time seen, not the last.
"""

from dataclasses import dataclass

from staygpu_exporter.text import stamp_ns


@dataclass(frozen=True)
class Cursor:
    stamp: int = 0  # in nanoseconds
    repeats: int = 0  # lines with that very time

    def after(self, block: str) -> "Cursor":
        lines = block.split("\n")
        latest = max(lines)  # times of one width sort as text
        if stamp_ns(latest) is None:
            latest = max(lines, key=lambda line: stamp_ns(line) or 0)
        stamp = stamp_ns(latest)
        if stamp is None or stamp < self.stamp:
            return self
        repeats = f"\n{block}".count(f"\n{latest.partition(' ')[0]} ")
        return Cursor(stamp, repeats + (self.repeats if stamp == self.stamp else 0))


class Divider:
    """Divides a stream that starts at or before a cursor into the lines up to it and those after it."""

    def __init__(self, cursor: Cursor) -> None:
        self._stamp, self._repeats_left = cursor.stamp, cursor.repeats
        self._passed = False

    def divide(self, block: str) -> tuple[str, str]:
        if self._passed:
            return "", block
        if Cursor().after(block).stamp < self._stamp:
            return block, ""
        start = 0
        for line in block.split("\n"):
            stamp = stamp_ns(line) or 0
            if stamp > self._stamp or (stamp == self._stamp and not self._repeats_left):
                break
            self._repeats_left -= stamp == self._stamp
            start += len(line) + 1
            if stamp == self._stamp and not self._repeats_left:
                break
        else:
            return block, ""
        self._passed = True
        return block[:start], block[start:]
