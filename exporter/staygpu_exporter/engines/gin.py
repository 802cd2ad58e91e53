"""Reads gin's access lines, which are written when a response ends."""

import re
from itertools import islice

from staygpu_exporter.model.value import Value
from staygpu_exporter.text import stamp_seconds

# Gin writes to standard output, and the server to standard error. The runtime copies and stamps each by itself, so on
# a busy host an access line can overtake lines that were written before it. This many seconds cover that.
STREAM_SKEW = 1.0

_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 1e-3, "µs": 1e-6, "us": 1e-6, "ns": 1e-9}
OWN_REQUEST = "?staygpu"  # ends the path of staygpu's own requests, which are not counted
_GENERATION = (
    r"api/(?:generate|chat)"
    r"|v1/(?:chat/completions|completions|responses(?:/compact)?|messages|audio/(?:transcriptions|speech)|systemone)"
)
_EMBEDDING = r"api/embed|api/embeddings|v1/embeddings"
# A request refused with 4xx reached no model. 499 is a client that left.
_REQUEST = re.compile(
    r"\| (?:[25]\d\d|499) \| +(?:(\d{1,4})h)?(?:(\d{1,2})m(?!s))?(\d{1,4}(?:\.\d{1,9})?)(s|ms|µs|us|ns) *\|"
    rf'[^|\n]*\| +POST +"/(?:{_GENERATION}|({_EMBEDDING}))(?!{re.escape(OWN_REQUEST)}")["?]',
    re.ASCII,
)
_FROM_ANOTHER_HOST = re.compile(rf'\| +(?!127\.0\.0\.1 |::1 )[\w.:]+ \|[^"\n|]*"(?![^"\n]*{re.escape(OWN_REQUEST)}")')
_STAMP = re.compile(r"(\d{4}/\d\d/\d\d) - (\d\d:\d\d:\d\d)")
_PULL = re.compile(r'POST +"/api/(?:pull|create)["?]')  # creating a model pulls its base


class Requests(Value):
    seconds: list[float]  # of each inference request
    embeddings: int  # how many of them
    last_line: str | None  # the line of the last one, unless that was the first line
    pull_ended: bool
    answers_a_client: bool  # on any route, leaving out staygpu and the container's own health check


def read_requests(text: str) -> Requests:
    seconds, embeddings, last = [], 0, 0
    for found in _REQUEST.finditer(text):
        seconds.append(_seconds_of(found))
        embeddings, last = embeddings + bool(found[5]), found.start()
    start = text.rfind("\n", 0, last)
    last_line = text[start + 1 : last] if start >= 0 else None
    return Requests(seconds, embeddings, last_line, bool(_PULL.search(text)), bool(_FROM_ANOTHER_HOST.search(text)))


def client_that_waited(text: str, seconds: float) -> str | None:
    """The address of the first inference request that took about that long, or longer."""
    for found in islice(_REQUEST.finditer(text), 20):
        if _seconds_of(found) >= 0.9 * seconds:
            address = re.search(r"([0-9a-fA-F.:]{2,45}) \| +POST", found[0])
            return address[1] if address else None
    return None


def last_request(text: str) -> str | None:
    """The line of the last inference request. Polls may follow it."""
    while (found := text.rfind("POST")) >= 0:
        start = text.rfind("\n", 0, found) + 1
        if _REQUEST.search(line := text[start:].partition("\n")[0]):
            return line
        text = text[:start]
    return None


def time_of_last_line(text: str, zone: str) -> float | None:
    """gin writes the server's local time."""
    found = _STAMP.search(text, text.rfind("\n") + 1)
    return stamp_seconds(f"{found[1].replace('/', '-')}T{found[2]}{zone}") if found else None


def has_an_own_load(text: str) -> bool:
    """Or an unload."""
    return f'/api/generate{OWN_REQUEST}"' in text


def _seconds_of(request: re.Match[str]) -> float:
    hours, minutes, number, unit, _ = request.groups()
    took = float(number) * _SECONDS[unit]
    return took + int(minutes) * 60 + int(hours or 0) * 3600 if minutes else took
