"""Puts a stream's pieces back together as whole lines. Where the stream was cut changes nothing."""

from collections.abc import Iterator

LONGEST_LINE = 2**20  # characters; a longer line is read in parts
_RECORD_STARTS = (" time=", " [GIN] ")


class Lines:
    def __init__(self) -> None:
        self._open_line = ""

    def feed(self, text: str) -> Iterator[str]:
        """Blocks of whole lines. A block that does not end in a line break is part of an overlong line."""
        for start in range(0, len(text), LONGEST_LINE):
            rest = self._open_line + text[start : start + LONGEST_LINE]
            while len(rest) > LONGEST_LINE and rest.find("\n", 0, LONGEST_LINE + 1) < 0:
                cut = _last_record_start(rest)
                yield rest[:cut]
                rest = rest[cut:]
            whole = rest.rfind("\n") + 1
            self._open_line = rest[whole:]
            if whole:
                yield rest[:whole]

    def end(self) -> Iterator[str]:
        rest, self._open_line = self._open_line, ""
        if rest:
            yield rest


def whole_lines(texts: Iterator[str]) -> Iterator[str]:
    lines = Lines()
    for text in texts:
        yield from lines.feed(text)
    yield from lines.end()


def _last_record_start(line: str) -> int:
    """A log whose line breaks were lost is one enormous line, and is best cut between two records."""
    start = max(line.rfind(mark, LONGEST_LINE // 2, LONGEST_LINE) for mark in _RECORD_STARTS)
    return start if start > 0 else LONGEST_LINE
