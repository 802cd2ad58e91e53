"""Docker's API through docker-py, with failures that say what to do.

Containers are addressed by name, so that a socket proxy can allow one by its name.
"""

import json
import os
import socket
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import docker
import msgspec
import requests
import urllib3
from docker.utils import kwargs_from_env
from urllib3.exceptions import ReadTimeoutError

from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_exporter.runtimes.docker.answers import Details, Event
from staygpu_exporter.runtimes.docker.frames import Frames
from staygpu_exporter.text import plain

_TIMEOUT = 10.0
_SILENCE = 300.0  # a stream has no heartbeat, so one that is silent for this long is opened again
_BLOCK, _PIECE, _PAUSE = 2**18, 2**14, 0.001
_LONGEST_OUTPUT = 2**22  # of an exec

_Answer = TypeVar("_Answer")


def container_path(name: str, call: str = "") -> str:
    return f"/containers/{quote(name, safe='')}{call and '/'}{call}"


def why_no_start(error: str) -> str:
    """Docker puts several layers of its own in front of a hook's words."""
    return plain(error.rpartition("stderr: ")[2].removesuffix(": unknown"), 200)


class Attachment(NamedTuple):
    connection: socket.socket
    wrapper: object  # holds docker-py's response, which may close the connection when it is garbage collected


class DockerApi:
    def __init__(self) -> None:
        self.address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
        self._client: docker.APIClient | None = None
        self._starts_refused_until = 0.0

    def call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Mapping[str, Any] | None = None,
        timeout: float = _TIMEOUT,
    ) -> Any:
        with self._explaining():
            response = self._send(method, path, params=query, json=body, timeout=timeout)
            return response.json() if response.content else None

    def get(self, path: str, kind: type[_Answer], query: Mapping[str, Any] | None = None) -> _Answer:
        with self._explaining():
            return _typed(self._send("GET", path, params=query, timeout=_TIMEOUT).content, kind)

    def inspect(self, name: str) -> Details:
        return self.get(container_path(name, "json"), Details)

    def events(self, query: Mapping[str, Any]) -> Iterator[Event | None]:
        """Yields None once the stream is open."""
        with self._stream("/events", query) as answer:
            yield None
            for line in filter(None, answer.iter_lines(None if answer.raw.chunked else 1)):
                yield _typed(line, Event)

    def log(self, name: str, query: Mapping[str, Any], *, tty: bool) -> Generator[bytes, None, None]:
        """Yields b"" once the stream is open. Raises SourceError if it breaks off."""
        with self._stream(container_path(name, "logs"), {"stdout": 1, "stderr": 1, **query}) as answer:
            yield b""
            data = iter(partial(answer.raw.read1, _BLOCK), b"") if query.get("follow") else _in_blocks(answer)
            frames = Frames(stamped="timestamps" in query)
            yield from data if tty else map(frames.feed, data)
            yield frames.end()

    def whole_log(self, name: str) -> Iterator[bytes]:
        return self.log(name, {}, tty=self.inspect(name).config.tty)

    def execute(self, name: str, script: str, timeout: float = _TIMEOUT) -> str:
        request = {"Cmd": ["sh", "-c", script], "AttachStdout": True, "AttachStderr": True}
        if time.monotonic() < self._starts_refused_until:
            raise ForbiddenError("the socket proxy does not allow POST /exec/ID/start")
        exec_id = self.call("POST", container_path(name, "exec"), body=request)["Id"]
        try:
            with (
                self._explaining(),
                self._send("POST", f"/exec/{exec_id}/start", json={}, timeout=timeout, stream=True) as answer,
            ):
                output = answer.raw.read(_LONGEST_OUTPUT)
        except ForbiddenError:  # Docker keeps an exec that never started, so few more are made
            self._starts_refused_until = time.monotonic() + _SILENCE
            raise
        if output[1:4] == b"\0\0\0":  # the daemon's own complaints come without a frame
            frames = Frames(stamped=False)
            output = frames.feed(output) + frames.end()
        return output.decode(errors="replace")

    def attach(self, name: str) -> Attachment:
        """To the input and output of a container that has yet to start."""
        with self._explaining():
            client = self._client = self._client or self._connect()
            stream = client.attach_socket(name, {"stdin": 1, "stdout": 1, "stream": 1})
            return Attachment(getattr(stream, "_sock", stream), stream)  # docker-py wraps all but a TLS socket

    @contextmanager
    def _stream(self, path: str, query: Mapping[str, Any]) -> Iterator[requests.Response]:
        with (
            self._explaining(),
            self._send("GET", path, params=query, timeout=(_TIMEOUT, _SILENCE), stream=True) as answer,
        ):
            try:
                yield answer
            except (requests.ConnectionError, ReadTimeoutError) as error:  # requests wraps urllib3's timeout
                if not any(isinstance(each, ReadTimeoutError) for each in (error, error.__context__)):
                    raise

    def _send(self, method: str, path: str, **options: Any) -> requests.Response:
        client = self._client = self._client or self._connect()
        return _checked(client.request(method, f"{client.base_url}/v{client.api_version}{path}", **options), path)

    def _connect(self) -> docker.APIClient:
        with closing(_client("1.41")) as first:
            answer = _checked(first.get(f"{first.base_url}/version", timeout=_TIMEOUT), "/version")
        return _client(answer.json().get("ApiVersion", "1.41"))

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError, docker.errors.DockerException, urllib3.exceptions.HTTPError) as error:
            self._client = None  # the daemon may come back as another version
            raise SourceError(f"Docker at {plain(self.address)} {_explain(error)}") from error


def _in_blocks(answer: requests.Response) -> Iterator[bytes]:
    """Docker writes a line at a time. A short pause lets lines collect in the socket, and saves a wake-up for each."""
    block = b""
    while piece := answer.raw.read(_PIECE):
        time.sleep(_PAUSE)
        if len(block := block + piece) >= _BLOCK:
            yield block
            block = b""
    yield block


def _typed(answer: bytes, kind: type[_Answer]) -> _Answer:
    """Docker writes null for an empty list or map. Such a field is dropped, and so gets its default."""
    document = json.loads(answer, object_hook=lambda fields: {key: v for key, v in fields.items() if v is not None})
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise SourceError(f"Docker gave an answer that staygpu does not understand: {plain(error)}") from error


def _client(version: str) -> docker.APIClient:
    client = docker.APIClient(version=version, **kwargs_from_env())
    client.trust_env = False  # HTTP_PROXY is not meant for a socket proxy
    client.headers["Connection"] = "close"  # docker-py would keep an idle connection for each URL
    return client


def _checked(response: requests.Response, path: str) -> requests.Response:
    if response.status_code < 400:
        return response
    if response.status_code in (401, 403, 405):
        response.close()
        call = "/exec/ID/start" if path.startswith("/exec/") else plain(path)
        raise ForbiddenError(f"the socket proxy does not allow {response.request.method} {call}")
    try:
        message = response.json()["message"]
    except (ValueError, LookupError, TypeError):
        message = f"Docker gave status {response.status_code}"
    raise (NotFoundError if response.status_code == 404 else SourceError)(plain(message, 800))


def _explain(error: BaseException) -> str:
    text = repr(error)
    if "PermissionError" in text:
        return "refuses this user. Run as root, or add the socket's group (in Compose, `group_add` with its number)"
    if "FileNotFoundError" in text:
        return "has no socket. Start Docker, mount its socket into this container, or set DOCKER_HOST"
    if "refused" in text:
        return "refuses the connection. Start Docker, or correct DOCKER_HOST"
    if isinstance(error, requests.Timeout | TimeoutError | ReadTimeoutError):
        return "does not answer in time"
    return f"failed: {plain(error, 200)}"
