"""Joins the records that a terminal broke at its width. Each keeps the number of its first line.

A server escapes the line breaks in a record's values, so a quote that is still open at a line's end gives this away.
"""

import re
from collections import Counter

# The bound keeps the search linear in a paste that has lost all its line breaks.
_CLOSED = r'(?:[^"\n\\]++|\\.|"(?:[^"\n\\]++|\\.)*+"){0,40}+'
# It starts at the equals sign, which access lines do not have.
_OPEN_RECORD = re.compile(rf'=(?<=level=){_CLOSED}(?:"|\n++[^\n="]{{0,100}}+=(?:{_CLOSED})")')
_OPEN_QUOTE = re.compile(rf'{_CLOSED}"')
_FIELD = re.compile(r" *(?!time=|level=)[\w.]{1,100}=")
_NEW_RECORD = re.compile(r"time=\d{4}-|\[GIN\] ")
_DIGIT = re.compile(r"\d")
_MOST_PARTS = 60
_LEAST_WIDTH = 60


def join_broken_records(block: str) -> str:
    if not _OPEN_RECORD.search(block):
        return block
    lines = block.replace("\r\n", "\n").split("\n")
    longest, count = max(Counter(map(len, lines)).items())
    width = longest if count > 1 and longest >= _LEAST_WIDTH else None  # a break there may be inside a word
    for first, line in enumerate(lines):
        if (start := line.find("time=")) >= 0 and _NEW_RECORD.match(line, start):
            record, parts = _joined(lines[first : first + _MOST_PARTS], line[:start], width)
            lines[first : first + parts] = [record, *[""] * (parts - 1)]
    return "\n".join(lines)


def _joined(lines: list[str], prefix: str, width: int | None) -> tuple[str, int]:
    """The record, and how many lines it takes. One whose quote never closes was cut short, and takes no more."""
    record, whole, shape = lines[0], (lines[0], 1), _DIGIT.sub("0", prefix)
    for number, line in enumerate(lines[1:], 1):
        rest = line[len(prefix) :] if _DIGIT.sub("0", line[: len(prefix)]) == shape else line
        if not rest.strip():
            continue
        is_mid_word = len(lines[number - 1]) == width
        if _NEW_RECORD.search(rest) or not (is_mid_word or _OPEN_QUOTE.match(record) or _FIELD.match(rest)):
            break
        record += rest if is_mid_word or record.endswith(" ") else f" {rest}"
        whole = whole if _OPEN_QUOTE.match(record) else (record, number + 1)
    return whole
