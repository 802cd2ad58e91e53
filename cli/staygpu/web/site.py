"""A WSGI application that answers each route from the last Snapshot and Report, and so waits on nothing."""

import json
import time
from collections.abc import Iterator
from http import HTTPStatus
from wsgiref.types import StartResponse, WSGIEnvironment

from staygpu.status.document import status_document
from staygpu.web.page import page_script, render_page, render_runbook
from staygpu.web.scrape import scrape
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import State
from staygpu_watchdog.report import Report

_STALLED_AFTER = 20
_TEXT = "text/plain; charset=utf-8"
_METRICS = "text/plain; version=0.0.4; charset=utf-8"
_HTML = "text/html; charset=utf-8"
_POLICY = "default-src 'none'; script-src 'self'; connect-src 'self'; style-src 'unsafe-inline'; img-src data:"
_SAFE_HEADERS = [
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
    ("Content-Security-Policy", _POLICY),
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
        (snapshot, report), age = self._latest, time.monotonic() - self._published_at
        stalled_for = age if age > _STALLED_AFTER else 0
        if stalled_for:  # what was ok then is not known to be so now
            states = ((seen, State.UNKNOWN if seen.state is State.OK else seen.state) for seen in snapshot.assessments)
            snapshot = replace(snapshot, assessments=tuple(replace(seen, state=state) for seen, state in states))
        if path == "/metrics":
            return 200, _METRICS, scrape(snapshot, report)
        if path == "/healthz":
            return (503, _TEXT, "the loop has stalled\n") if stalled_for else (200, _TEXT, "ok\n")
        if path == "/page.js":
            return 200, "text/javascript; charset=utf-8", page_script()
        if path == "/runbook":
            return 200, _HTML, render_runbook()
        if path not in ("/", "/status"):
            return 404, _TEXT, "Not found. There are /, /metrics, /status, /runbook and /healthz.\n"
        document = status_document(snapshot, report, simulated=self._simulated, stalled_for=stalled_for)
        if path == "/status":
            return 200, "application/json", json.dumps(document, indent=1)
        return 200, _HTML, render_page(document)
