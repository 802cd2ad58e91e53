"""Undoes what tools and editors do inside a log's lines. Each line keeps its number.

A prefix needs no undoing, since the scanner finds records wherever they stand.
"""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

from staygpu_exporter.diagnose.wrapping import join_broken_records
from staygpu_exporter.logs.lines import whole_lines
from staygpu_exporter.logs.scanner import unescape

_TEXT_KEYS = ("log", "MESSAGE", "message", "line", "textPayload", "body")
_DOCKER_SPLITS_AT = 16_000  # 16 KiB, less a margin for characters of several bytes
_CRI_LINE = re.compile(r"\S+ std(?:out|err) ([PF]) ")
_CRI_STREAM = re.compile(r" std(?:out|err) [PF] ")
_CRI_PART = re.compile(r"P (?<=std(?:out|err) P )")
_LONGEST_PREAMBLE = 2**20  # characters of other text before a CRI file
_BLOCK_START = 4096
_JSON_START = re.compile(r'\{\s*"')
_CUT_ENTRY = re.compile(rf'"(?:{"|".join(_TEXT_KEYS)}|msg)": ?"((?>[^"\\]++|\\.)*+)')  # its end was cut off in pasting
_LONGEST_CUT_ENTRY = 2**14
_JSON = json.JSONDecoder(strict=False)
_INLINE_CODE = re.compile(r"(?<!`)`[^`\n]{1,200}`(?!`)")
_PROSE = re.compile(r"[^\W\d]{2} [^\W\d]")

# Text that must be there, and whose first character is quick to look for; a pattern; and its replacement.
_REWRITES: tuple[tuple[str, re.Pattern[str], Any], ...] = tuple(
    (sign, re.compile(pattern), replacement)
    for sign, pattern, replacement in (
        ("#033[", r"#033\[", "\x1b["),  # rsyslog
        ("^[[", r"\^\[\[", "\x1b["),  # a pager
        ("\u241b", "\u241b", "\x1b"),
        ("\\_", r"\\([_\[\]*|<>#.()-])", r"\1"),  # Markdown
        ("&", "&(?:quot|apos|lt|gt|amp|#3[49]|#x2[27]);", lambda found: html.unescape(found[0])),
        ("\u201d", "[\u201c\u201d]", '"'),
        ("\xa0", "\xa0", " "),
        ("\ufffds ", "\ufffds ", "\u00b5s "),  # saved as Latin-1
    )
)


def unpaste(texts: Iterator[str]) -> Iterator[str]:
    """Blocks of whole lines, as the server wrote them."""
    return map(join_broken_records, map(_rewrite, whole_lines(map(_Unwrapper().unwrap, whole_lines(texts)))))


class _Unwrapper:
    """Takes the text out of JSON, and joins the lines that a runtime stored in parts."""

    def __init__(self) -> None:
        self._breaks_owed = self._characters_read = 0

    def unwrap(self, block: str) -> str:
        # Past any preamble a CRI file shows itself at a block's start, which spares other logs the search for parts.
        may_be_cri = self._characters_read < _LONGEST_PREAMBLE or _CRI_STREAM.search(block, 0, _BLOCK_START)
        has_parts = may_be_cri and _CRI_PART.search(block)
        self._characters_read += len(block)
        if not (self._breaks_owed or has_parts or ("{" in block and _JSON_START.search(block))):
            return block
        *whole, rest = block.split("\n")
        return "".join(self._line(line, "\n") for line in whole) + self._line(rest, "")

    def _line(self, line: str, ending: str) -> str:
        if cri := _CRI_LINE.match(line):
            text, goes_on = line[cri.end() if self._breaks_owed else 0 :], cri[1] == "P"
        else:
            text, goes_on = _out_of_json(line)
        if goes_on or not ending:
            self._breaks_owed += len(ending)
            return text
        owed, self._breaks_owed = self._breaks_owed, 0
        return text + "\n" * (1 + owed)


def _out_of_json(line: str) -> tuple[str, bool]:
    """The line with each JSON entry replaced by its text, and whether the last entry is only a part."""
    pieces, done, goes_on = [], 0, False
    while start := _JSON_START.search(line, done):
        try:
            entry, end = _JSON.raw_decode(line, start.start())
        except (ValueError, RecursionError):
            if not (member := _CUT_ENTRY.search(line, start.start(), start.start() + _LONGEST_CUT_ENTRY)):
                break
            entry, end = {"log": unescape(member[1])}, len(line)
        text = _text_of(entry)
        if text is None:
            break
        goes_on = len(text) > _DOCKER_SPLITS_AT and not text.endswith("\n")
        pieces += [line[done : start.start()], text.rstrip("\r\n").replace("\n", " ")]
        done = end
    return "".join([*pieces, line[done:]]), goes_on


def _text_of(entry: dict[str, Any]) -> str | None:
    for text in map(entry.get, _TEXT_KEYS):
        if isinstance(text, str):
            return text
        if text and isinstance(text, list) and all(type(byte) is int and 0 <= byte < 256 for byte in text):
            return bytes(text).decode(errors="replace")  # journald does this to a line with colours
    if "function" in entry and "msg" in entry:  # llama-server in early 2024
        return f"{entry['function']}: {entry['msg']}"
    is_pino = isinstance(entry.get("level"), int) and isinstance(entry.get("msg"), str)  # apps that bundle a server
    return entry["msg"] if is_pino else None


def _rewrite(block: str) -> str:
    if any(sign[0] in block and sign in block for sign, _, _ in _REWRITES) or "`" in block:
        return "\n".join(map(_rewrite_line, block.split("\n")))
    return block


def _rewrite_line(line: str) -> str:
    for sign, pattern, replacement in _REWRITES:
        if sign in line:
            line = pattern.sub(replacement, line)
    # In a pasted report, an error in `backticks` inside a sentence is a quotation, and must not be counted.
    if "`" in line and _PROSE.search(prose := _INLINE_CODE.sub("", line)):
        return prose
    return line
