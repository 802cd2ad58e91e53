"""Finds records in text, wherever they stand.

Nothing is anchored to the start of a line, so a tool's prefix or lost line breaks change nothing. Instead the
scan consumes each record whole, its quoted values included, so an error quoted inside one is never seen.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import pairwise

from staygpu_exporter.logs.patterns import IN_QUOTES, QUOTED
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.facts import Fact, LogEntry
from staygpu_exporter.model.rules import Fields, Line, Record, Rule

# Where a paste dropped its breaks and left no space, a bare value runs into the next line.
_BARE = r'(?>[^\s"cglt]++|(?!cuda driver |ggml_cuda_init: |(?:llm_)?load_tensors: |time=\d)[cglt])*+'
_VALUE = f"{QUOTED}|{_BARE}"
_KEY = r'[\w.]{1,100}+|"[\w. ]{1,100}+"'
_BODY = rf"({_VALUE})((?> ++(?!time=|level=)(?:{_KEY})=(?:{_VALUE}))*+)"
# People often trim a record's time, level and source. The first group is the source, or a stand-in if that was trimmed.
_RECORDS = (
    rf"level=\w{{1,20}}+ ++(source=\S{{1,200}}+ ++)?msg={_BODY}",
    rf"source=(\w{{1,60}}+\.go:\d{{1,6}}) msg={_BODY}",
    rf'msg(=)(?<![^\s`]msg=)(?="){_BODY}',
)
# Within a record that has been found. Its groups leave out the quotes.
_FIELD = re.compile(rf' "?((?<=")[\w. ]{{1,100}}+|[\w.]{{1,100}}+)"?="?((?<="){IN_QUOTES}|[^\s"]*+)')
_QUOTED_VALUES = (rf"={QUOTED}", rf": ?{QUOTED}")
_STARTS_WITH_A_LETTER = re.compile(r"\w[^?*+{]")
_NOTHING = "(?!)"  # an empty pattern would match everything
_ESCAPE = re.compile(r"\\(.)")
_COLOUR = re.compile(r"\x1b\[[0-9;?]*+[A-Za-z]")
_LONGEST_PREFIX, _LONGEST_LEAD = 160, 48
_LONGEST_EVIDENCE = 2400
_LONGEST_PART = 2**14  # of a record's message, and of its fields; a rule sees no more


def unescape(text: str) -> str:
    return _ESCAPE.sub(lambda found: " " if found[1] in "nrt" else found[1], text) if "\\" in text else text


@lru_cache(64)  # most records of a load are those of the load before
def _record_fact(fact_of: Callable[[Fields], Fact | None], message: str, rest: str) -> Fact | None:
    pairs = _FIELD.findall(rest)
    if "\\" in rest:
        pairs = [(key, unescape(value)) for key, value in pairs]
    return fact_of(defaultdict(str, pairs, msg=message))


def _any_of(patterns: Sequence[str]) -> tuple[re.Pattern[str], dict[int | None, tuple[int, range]]]:
    """One pattern for them all, and a table from a match's `lastindex` to the one that matched and its groups."""
    branches = defaultdict(list)
    for index, pattern in enumerate(patterns):
        # The regex engine tries choices in turn, so those with the same first letter share a branch.
        first = pattern[0] if _STARTS_WITH_A_LETTER.match(pattern) else ""
        # The empty group that ends each choice tells which one matched. A group in front would slow the search.
        branches[first].append(f"{pattern.removeprefix(first)}(?P<_{index}>)")
    choices = (f"{first}(?:{'|'.join(rests)})" if first else "|".join(rests) for first, rests in branches.items())
    whole = re.compile("|".join(choices) or _NOTHING, re.ASCII)
    indexes = {end: int(name[1:]) for name, end in whole.groupindex.items()}
    return whole, {end: (indexes[end], range(start + 1, end)) for start, end in pairwise([0, *indexes])}


class Scanner:
    """Threads can share one."""

    def __init__(self, tables: Mapping[Engine | None, Sequence[Rule]], ignored: Sequence[str] = ()) -> None:
        """`tables` has the rules of each engine. Text that matches one of the `ignored` patterns is passed over."""
        rules = [(engine, rule) for engine, table in tables.items() for rule in table]
        self._lines = [(engine, rule) for engine, rule in rules if isinstance(rule, Line)]
        self._messages = [(engine, rule) for engine, rule in rules if isinstance(rule, Record)]
        patterns = [*(rule.pattern for _, rule in self._lines), *_RECORDS, *ignored, *_QUOTED_VALUES]
        self._any_record, self._record_choices = _any_of(patterns)
        self._any_message, self._message_choices = _any_of([f"(?:{rule.pattern})" for _, rule in self._messages])

    def scan(self, text: str, first_line: int = 1) -> Generator[LogEntry, None, int]:
        """Returns the number of the line that comes next."""
        if "\x1b" in text:
            text = _COLOUR.sub("", text)
        if "\r" in text:
            text = text.replace("\r\n", "\n")
        line, line_start, counted_to = first_line, 0, 0
        for found, engine, fact in self._facts(text):
            start, end = found.span()
            if breaks := text.count("\n", counted_to, start):
                line, line_start = line + breaks, text.rfind("\n", counted_to, start) + 1
            counted_to = start
            if start - line_start <= _LONGEST_PREFIX:
                prefix = lead = text[line_start:start]
            else:
                prefix, lead = text[line_start : line_start + _LONGEST_PREFIX], text[start - _LONGEST_LEAD : start]
            evidence = text[start : min(end, start + _LONGEST_EVIDENCE)]
            yield LogEntry(fact, engine, line, evidence, prefix, lead)
        return line + text.count("\n", counted_to)

    def _facts(self, text: str, *, wrapped: bool = False) -> Iterator[tuple[re.Match[str], Engine | None, Fact]]:
        lines = len(self._lines)
        for found in self._any_record.finditer(text):
            index, groups = self._record_choices[found.lastindex]
            if index < lines:
                engine, rule = self._lines[index]
                if fact := rule.fact(*map(found.group, groups)):
                    yield found, engine, fact
            elif index < lines + len(_RECORDS) and not wrapped:
                source, message, rest = found.group(*groups)
                message = unescape(message[:_LONGEST_PART].removeprefix('"').removesuffix('"'))
                if known := self._any_message.match(message):
                    engine, record_rule = self._messages[self._message_choices[known.lastindex][0]]
                    if fact := _record_fact(record_rule.fact, message, rest[:_LONGEST_PART]):
                        yield found, engine, fact
                elif not source:
                    # Ollama always names a source. A record without one is a supervisor passing on its child's line.
                    for _, engine, fact in self._facts(message, wrapped=True):
                        yield found, engine, fact
