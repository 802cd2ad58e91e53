"""Sizes, durations and times, read from and written as text."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime

KIB, MIB, GIB = 2**10, 2**20, 2**30
NANOSECONDS = 10**9
DAY = 86400

_BYTES = {"B": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB, "TiB": 2**40, "KB": 10**3, "MB": 10**6, "GB": 10**9}
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]{1,9})?) *(B|[KMGT]iB|[KMG]B)")
_STAMP = re.compile(r"(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?(Z|[+-]\d\d:\d\d)", re.ASCII)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": DAY}
_DURATION_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)(ms|[smhd]|$)")
_INTEGER = re.compile(r"-?[0-9]{1,15}")
_URL_CREDENTIALS = re.compile(r"://\S*@")


def sizes_in(text: str) -> list[int]:
    return [_bytes(number, unit) for number, unit in _SIZE.findall(text)]


def size_in(text: str) -> int | None:
    found = _SIZE.search(text)
    return _bytes(*found.groups()) if found else None


def _bytes(number: str, unit: str) -> int:
    return int(float(number) * _BYTES[unit])


def integer_in(text: str) -> int | None:
    found = _INTEGER.match(text)
    return int(found[0]) if found else None


def duration_in(text: str) -> float | None:
    """The seconds of 90, 90s, 5m or 1h30m. None unless that is the whole text."""
    parts = _DURATION_PART.findall(text)
    if not parts or "".join(map("".join, parts)) != text or (len(parts) > 1 and not parts[-1][1]):
        return None
    return float(sum(float(number) * _SECONDS[unit or "s"] for number, unit in parts))


def version_in(text: str) -> tuple[int, ...]:
    """Its major and minor number."""
    return tuple(map(int, re.findall(r"[0-9]{1,4}", text)[:2]))


def stamp_ns(text: str) -> int | None:
    """Nanoseconds since 1970 of the RFC 3339 time that `text` starts with."""
    found = _STAMP.match(text)
    if not found:
        return None
    try:
        whole = int(datetime.fromisoformat(found[1] + found[3]).timestamp())
    except (ValueError, OverflowError):
        return None
    return whole * NANOSECONDS + int((found[2] or "").ljust(9, "0"))


def stamp_seconds(text: str) -> float | None:
    stamp = stamp_ns(text)
    return None if stamp is None else stamp / NANOSECONDS


def size_text(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def duration_text(seconds: float) -> str:
    """As the flags take it: 45s, 10m, 1h30m."""
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    hours, minutes = divmod(minutes, 60)
    return "".join(f"{n}{unit}" for n, unit in ((hours, "h"), (minutes, "m"), (rest, "s")) if n) or "0s"


def time_text(seconds: float) -> str:
    """In the local time zone, which the variable TZ sets."""
    return datetime.fromtimestamp(seconds, UTC).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def plain(text: object, limit: int = 300) -> str:
    """Someone else's text as one short line, without control characters or a URL's credentials."""
    line = _URL_CREDENTIALS.sub("://", " ".join(str(text)[: limit * 8].split()))
    if not line.isprintable():
        line = "".join(character if character.isprintable() else "?" for character in line[: limit + 1])
    return line if len(line) <= limit else line[: limit - 3] + "..."


def listed(names: Sequence[str], most: int = 5) -> str:
    """As in a sentence: a, b and c."""
    shown = [*names[:most], *([f"{len(names) - most} more"] if len(names) > most else [])]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
