"""Lines that are made to be slow: a piece of some rule's sample, repeated, behind the start of another."""

import random
import re

from staygpu_exporter.engines.catalog import ENGINES
from staygpu_exporter.engines.ggml import rules as ggml
from staygpu_exporter.model.rules import Record

RECORD = "time=2026-01-05T10:00:00.000Z level=INFO source=server.go:1 "
_RULES = [*ggml.RULES, *(rule for engine in ENGINES for rule in engine.rules)]
_SAMPLES = [RECORD * isinstance(rule, Record) + rule.sample for rule in _RULES]
_SAMPLES += [
    '{"log":"a\\n"}',
    "2026 stderr P a",
    "print_info: a",
    "general.a = b",
    "token = 1 'a'",
    "web-1  | [pod/a] [ 1] ",
]
_FILLERS = [
    *" a1.`\"\\=:-({['\x1b&",
    " a=b",
    "\\_",
    "\x1b[1",
    "://",
    "`a",
    "\u00e9",
    "\U0001f600",
    " -m ",
    "\n",
    "sha256-",
]
# Each of these once took minutes or gigabytes.
KNOWN = [(f"{RECORD}msg=a", " a=b"), ("", "- kv 1: "), ("`", "a"), (f'{RECORD}msg="', "\\a")]
KNOWN += [("", "ggml_"), (f'{RECORD}msg="inference compute"', " " * 16_000 + f'a=b\n{RECORD}msg="inference compute"')]


def slow_lines(seed, count):
    """Pairs of a start and the piece to repeat after it."""
    chance = random.Random(seed)
    for _ in range(count):
        sample = chance.choice(_SAMPLES)
        cuts = [0, *(found.end() for found in re.finditer(r"\w+|\W", sample))]
        first, last = sorted(chance.sample(cuts, 2))
        piece = chance.choice([sample[first:last], sample[:last], chance.choice(_FILLERS), chance.choice(_FILLERS)])
        yield sample[:last], piece


def line_of(start, piece, length):
    return start + piece * (length // len(piece)) + "\n"
