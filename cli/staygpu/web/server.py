"""An HTTP server that slow, idle or many clients cannot starve."""

import errno
import socket
import socketserver
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from typing import Any

from staygpu.terminal import CannotError

_MOST_CONNECTIONS = 64
_SAFE_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
}


@dataclass(frozen=True)
class Answer:
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    status: int = 200


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    block_on_close = False
    request_queue_size = 512

    def __init__(self, address: tuple[str, int], answer: Callable[[str], Answer]) -> None:
        host, port = address
        self.answer, self.address_family = answer, socket.AF_INET6 if ":" in host else socket.AF_INET
        self._last_active: dict[Any, float] = {}  # by connection
        shown = f"[{host}]" if ":" in host else host
        try:
            super().__init__(address, _Handler)
        except (OSError, TypeError, ValueError) as error:
            in_use = isinstance(error, OSError) and error.errno == errno.EADDRINUSE
            fix = "Stop what uses that port, or set --listen" if in_use else "Correct --listen"
            raise CannotError(
                f"cannot listen on {shown}:{port}: {getattr(error, 'strerror', error)}. {fix}."
            ) from error
        self.url = f"http://{shown}:{self.server_address[1]}/"

    def start(self) -> None:
        """Its threads end with the process."""
        threading.Thread(target=self.serve_forever, args=(3600,), daemon=True).start()

    def process_request(self, request: Any, client_address: Any) -> None:
        """When there are too many connections, the one that has been quiet for longest makes room."""
        active = self._last_active.copy()
        if len(active) >= _MOST_CONNECTIONS:
            oldest = min(active, key=active.__getitem__)
            self._last_active.pop(oldest, None)
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self.note_activity(request)
        super().process_request(request, client_address)

    def note_activity(self, request: Any) -> None:
        self._last_active[request] = time.monotonic()

    def shutdown_request(self, request: Any) -> None:
        self._last_active.pop(request, None)
        super().shutdown_request(request)


class _Handler(BaseHTTPRequestHandler):
    server: Server
    protocol_version = "HTTP/1.1"
    timeout = 90  # longer than the usual gap between scrapes
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError):
            super().handle()

    def do_GET(self) -> None:
        self.server.note_activity(self.request)
        answer = self.server.answer(self.path.partition("?")[0])
        self.send_response_only(answer.status)
        for name, value in {
            "Content-Type": answer.content_type,
            "Content-Length": len(answer.body),
            **_SAFE_HEADERS,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer.body)

    do_HEAD = do_GET

    def do_POST(self) -> None:
        self.send_error(405, "staygpu's HTTP is read-only")

    do_PUT = do_DELETE = do_PATCH = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are no news."""
