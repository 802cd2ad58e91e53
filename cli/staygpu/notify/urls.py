"""Reads --notify and --notify-file. The URLs are secrets, so an error names their place and never their text."""

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from staygpu.notify.sender import Destination, send
from staygpu.terminal import CannotError
from staygpu_exporter.model.value import Value
from staygpu_exporter.text import plain

_MOST_URLS, _LARGEST_FILE = 10, 2**16
_SCHEME = r"[a-zA-Z][a-zA-Z0-9]{1,19}(?=://)"
_BETWEEN_URLS = re.compile(rf"[,;|\s\"']+(?={_SCHEME})|[,;|](?:\s+|(?=[a-zA-Z]\w*:/))")  # a URL may have commas too
_EXAMPLE = "Write it as Apprise does, like ntfys://ntfy.sh/TOPIC"


class Destinations(Value):
    usable: tuple[Destination, ...] = ()
    problems: tuple[str, ...] = ()  # with the others. A mistake in one must not keep the watchdog from starting.


def read_destinations(values: Sequence[str], file: str | None) -> Destinations:
    urls = [(f"URL {number} of --notify", url) for number, url in enumerate(chain(*map(_split, values)), 1)]
    usable, problems = {}, []
    try:
        for number, line in enumerate(_lines(file) if file else (), 1):
            urls += [(f"line {number} of --notify-file", url) for url in _split(re.sub(r"(^|\s)#.*", "", line))]
    except CannotError as error:
        problems.append(error.message)
    if len(urls) > _MOST_URLS:
        problems.append(f"there are more than {_MOST_URLS} URLs to notify, and the rest get nothing. Remove some.")
    for place, url in urls[:_MOST_URLS]:
        if (scheme := re.match(_SCHEME, url)) and not re.search(r"\s", url):
            usable[url] = Destination(f"{place} ({scheme[0]})", url)
        else:
            problems.append(f"{place} is not one URL. {_EXAMPLE}, with %20 for a space.")
    return Destinations(tuple(usable.values()), tuple(problems))


def checked(destinations: Destinations) -> Destinations:
    """Asks Apprise, and sends nothing. A busy host's timeout says nothing about a URL."""
    with ThreadPoolExecutor(2) as pool:
        failures = zip(destinations.usable, pool.map(lambda each: send(each, None), destinations.usable), strict=True)
        refused = [destination for destination, failure in failures if failure and failure.is_final]
    problems = (*destinations.problems, *(f"Apprise does not accept {each.name}. {_EXAMPLE}." for each in refused))
    return Destinations(tuple(each for each in destinations.usable if each not in refused), problems)


def _split(text: str) -> list[str]:
    return [url for part in _BETWEEN_URLS.split(text) if (url := part.strip().strip(",;\"'\u200b\ufeff"))]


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
