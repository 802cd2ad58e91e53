"""Calls an inference server's HTTP API."""

import json
import math
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import requests
import urllib3

from staygpu_exporter.model.container import Container
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError, UnansweredError
from staygpu_exporter.runtimes import Runtime
from staygpu_exporter.text import plain
from staygpu_exporter.web_client import fetch, reason_for

_CONNECT_TIMEOUT = 1.5
_SEND = 'exec 3<>"/dev/tcp/127.0.0.1/$0" && printf %s "$1" >&3 && exec cat <&3'
_ERRORS = {401: ForbiddenError, 403: ForbiddenError, 404: NotFoundError}


class ServerApi:
    """Tries the container's addresses in turn and then its own loopback, and keeps the first that answers."""

    def __init__(self, runtime: Runtime, container: Container) -> None:
        self._runtime, self._container, self._urls = runtime, container, container.api_urls
        self._may_exec = container.api_port is not None

    def __call__(self, path: str, body: Mapping[str, Any] | None = None, timeout: float = 5.0) -> Any:
        status, answer = self._fetch(path, body, timeout)
        where = plain("".join(self._urls[:1]) + path.partition("?")[0])
        if status != 200:
            said = plain(answer[:2000].decode(errors="replace"), 160)
            raise _ERRORS.get(status, SourceError)(f"{where} gave {status}: {said}")
        if path == "/metrics":
            return answer.decode(errors="replace")
        try:
            return json.loads(answer)
        except (ValueError, RecursionError) as error:
            raise SourceError(f"{where} gave no JSON") from error

    def _fetch(self, path: str, body: Mapping[str, Any] | None, timeout: float) -> tuple[int, bytes]:
        failures = []
        for url in self._urls:
            try:
                answer = fetch(url + path, body, (_CONNECT_TIMEOUT, timeout))
            except requests.RequestException as error:
                failures.append(f"{plain(url)}: {reason_for(error)}")
                if isinstance(error, requests.ReadTimeout):
                    raise UnansweredError(failures[-1]) from error
                # Only a failure to connect comes wrapped like this. After any other, the server may have the request.
                if not isinstance(error.__context__, urllib3.exceptions.MaxRetryError):
                    break
            else:
                self._urls, self._may_exec = (url,), False
                return answer
        else:
            if self._may_exec and (inside := self._fetch_by_exec(path, body, timeout)):
                self._urls = ()
                return inside
        raise SourceError("; ".join(failures) or "it has no address, and does not answer on its own loopback")

    def _fetch_by_exec(self, path: str, body: Mapping[str, Any] | None, timeout: float) -> tuple[int, bytes] | None:
        """Ollama's image has no HTTP client, but bash can open a socket. HTTP/1.0 keeps the answer unchunked."""
        text = "" if body is None else json.dumps(body)
        head = f"{'GET' if body is None else 'POST'} {path} HTTP/1.0\r\nHost: localhost\r\nContent-Length: {len(text)}"
        request = f"{head}\r\nContent-Type: application/json\r\n\r\n{text}"
        command = ["timeout", str(math.ceil(timeout)), "bash", "-c", _SEND, str(self._container.api_port), request]
        with suppress(SourceError):
            output = self._runtime.execute(self._container, shlex.join(command), timeout + 5)
            if status := re.match(r"HTTP/1\.[01] (\d{3})", output):
                return int(status[1]), output.partition("\r\n\r\n")[2].encode()
        return None
