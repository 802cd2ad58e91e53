"""A WSGI application that answers each route from the last Snapshot and Report, and so waits on nothing."""

import json
import time
from collections.abc import Iterator
from http import HTTPStatus
from wsgiref.types import StartResponse, WSGIEnvironment

from staygpu.status.document import status_document
from staygpu.web.page import render_page, render_runbook
from staygpu.web.scrape import scrape
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_watchdog.report import Report

_STALLED_AFTER = 30
_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"
_HTML = "text/html; charset=utf-8"
_SAFE_HEADERS = [
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
    ("Content-Security-Policy", "default-src 'none'; style-src 'unsafe-inline'; img-src data:"),
]


class Site:
    def __init__(self, *, simulated: bool) -> None:
        self._simulated = simulated
        self.publish(Snapshot(), Report())

    def publish(self, snapshot: Snapshot, report: Report) -> None:
        self._latest, self._published_at = (snapshot, report), time.monotonic()

    def __call__(self, request: WSGIEnvironment, start_response: StartResponse) -> Iterator[bytes]:
        """As a generator it gives no length, so waitress closes the connection and drops any pipelined requests."""
        method = request["REQUEST_METHOD"]
        status, content_type, text = self._answer(method, request["PATH_INFO"])
        start_response(f"{status} {HTTPStatus(status).phrase}", [("Content-Type", content_type), *_SAFE_HEADERS])
        yield b"" if method == "HEAD" else text.encode(errors="replace")

    def _answer(self, method: str, path: str) -> tuple[int, str, str]:
        if method not in ("GET", "HEAD"):
            return 405, _TEXT, "staygpu's HTTP is read-only.\n"
        if path == "/metrics":
            return 200, _METRICS, scrape(*self._latest)
        if path == "/healthz":
            stalled = time.monotonic() - self._published_at > _STALLED_AFTER
            return (503, _TEXT, "the loop has stalled\n") if stalled else (200, _TEXT, "ok\n")
        if path == "/runbook":
            return 200, _HTML, render_runbook()
        if path not in ("/", "/status"):
            return 404, _TEXT, "Not found. There are /, /metrics, /status, /runbook and /healthz.\n"
        document = status_document(*self._latest, simulated=self._simulated)
        if path == "/status":
            return 200, "application/json", json.dumps(document, indent=1)
        return 200, _HTML, render_page(document)
