"""Tells a service such as healthchecks.io every minute that staygpu is watching. That service raises the alarm."""

from collections.abc import Callable

import requests
import structlog

from staygpu.settings import is_http_url
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.snapshot import Snapshot

_EVERY = 60
_LISTING_LASTS = 90

log = structlog.get_logger()


def beat(url: str) -> None:
    """Blocks. The URL is a secret, and the errors of requests quote it, so none of their text is passed on."""
    if not is_http_url(url):
        raise SourceError("--heartbeat is not an http:// or https:// URL")
    try:
        with requests.get(url, timeout=10, stream=True) as answer:
            if not answer.ok:
                raise SourceError(f"its URL gave status {answer.status_code}")
    except (requests.RequestException, ValueError) as error:
        raise SourceError(f"its URL cannot be reached ({type(error).__name__})") from None


class Heartbeat:
    def __init__(self, send: Callable[[], None] | None, jobs: Jobs) -> None:
        self._send, self._jobs, self._sent_at = send, jobs, 0.0
        self.problem: str | None = None

    def step(self, snapshot: Snapshot) -> None:
        listing, now = snapshot.listing, snapshot.at
        is_watching = listing and not listing.problem and now - listing.at < _LISTING_LASTS
        if self._send and is_watching and now - self._sent_at >= _EVERY:
            self._sent_at = now
            self._jobs.start(("heartbeat",), self._send, self._note)

    def _note(self, error: SourceError | None) -> None:
        if error and not self.problem:
            log.warning("The heartbeat failed.", problem=str(error))
        self.problem = f"The last heartbeat failed: {error}" if error else None
