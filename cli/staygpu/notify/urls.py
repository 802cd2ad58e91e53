"""Reads --notify and --notify-file. The URLs are secrets, so an error names their place and never their text."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from staygpu.notify.sender import Destination, send
from staygpu.terminal import CannotError
from staygpu_exporter.text import plain

_MOST_URLS, _LARGEST_FILE = 10, 2**16
_SCHEME = r"[a-zA-Z][a-zA-Z0-9]{1,19}(?=://)"
_BETWEEN_URLS = re.compile(rf"[,\s\"']+(?={_SCHEME})")  # a URL may have commas of its own
_EXAMPLE = "Write it as Apprise does, like ntfys://ntfy.sh/TOPIC"


def read_destinations(values: Sequence[str], file: str | None) -> tuple[Destination, ...]:
    urls = [(f"URL {number} of --notify", url) for number, url in enumerate(_split(" ".join(values)), 1)]
    for number, line in enumerate(_lines(file) if file else (), 1):
        urls += [(f"line {number} of --notify-file", url) for url in _split(re.sub(r"(^|\s)#.*", "", line))]
    if len(urls) > _MOST_URLS:
        raise CannotError(f"there are more than {_MOST_URLS} URLs to notify. Remove some.")
    destinations = {}
    for place, url in urls:
        if not (scheme := re.match(_SCHEME, url)) or re.search(r"\s", url):
            raise CannotError(f"{place} is not one URL. {_EXAMPLE}, with %20 for a space.")
        destinations[url] = Destination(f"{place} ({scheme[0]})", url)
    return tuple(destinations.values())


def refuse_invalid(destinations: Sequence[Destination]) -> None:
    """Asks Apprise, and sends nothing."""
    with ThreadPoolExecutor(2) as pool:
        failures = pool.map(lambda each: send(each, None), destinations)
        for destination, failure in zip(destinations, failures, strict=True):
            if failure and failure.is_final:  # a busy host's timeout must not stop the watchdog
                raise CannotError(f"Apprise does not accept {destination.name}. {_EXAMPLE}.")


def _split(text: str) -> list[str]:
    return [url for part in _BETWEEN_URLS.split(text) if (url := part.strip().strip(",\"'\u200b\ufeff"))]


def _lines(name: str) -> Iterator[str]:
    from staygpu_exporter.diagnose.decoding import UnreadableError, read_text

    if "://" in name:
        raise CannotError("--notify-file takes the path of a file. Give a URL with --notify.")
    text = ""
    try:
        with Path(name).open("rb") as file:
            for chunk in read_text(file):
                if len(text := text + chunk) > _LARGEST_FILE:
                    raise CannotError("--notify-file is larger than 64 KiB. It should hold one URL on each line.")
    except (OSError, UnreadableError) as error:
        raise CannotError(
            f"cannot read --notify-file {plain(name)}: {getattr(error, 'strerror', 'it is not text')}. "
            "In a container, the file must be mounted there, and readable by its user."
        ) from error
    if not re.search(r"^\s*[^#\s]", text.lstrip("\ufeff"), re.MULTILINE):
        raise CannotError(f"--notify-file {plain(name)} has no URL. {_EXAMPLE}.")
    yield from text.lstrip("\ufeff").splitlines()
