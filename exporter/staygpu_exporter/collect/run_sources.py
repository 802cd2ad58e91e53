"""The probe, the poll, the sample and the check of one run of a container. Each blocks."""

import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from staygpu_exporter.assess.activity import DOWNLOAD_BYTES_A_SECOND, is_receiving, why_busy
from staygpu_exporter.backoff import Backoff
from staygpu_exporter.clock import Clock
from staygpu_exporter.collect.connections import LIST_CONNECTIONS, read_connections, read_tables
from staygpu_exporter.gpus import Driver
from staygpu_exporter.gpus.nvidia.probe import probe_script, read_probe
from staygpu_exporter.interpret.last_words import last_words
from staygpu_exporter.model.container import Connect, Container, RunId
from staygpu_exporter.model.engine import Call
from staygpu_exporter.model.errors import ForbiddenError, SourceError, UnansweredError
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.readings import (
    Access,
    ActivityReading,
    ApiReading,
    CheckReading,
    LastLines,
    Probe,
    ProbeReading,
    Reading,
    Usage,
)
from staygpu_exporter.model.value import Value, replace
from staygpu_exporter.model.work import Check, Response
from staygpu_exporter.runtimes import Runtime
from staygpu_exporter.text import NANOSECONDS, plain

_SAMPLE_SECONDS = 0.7
_GENERIC_SAMPLE_SECONDS = 4  # longer, since video and other jobs come in bursts
_READ_COUNTERS = (
    'counts() { for file in /proc/[0-9]*/io; do read -r _ count <"$file" && echo "$file $count"; done 2>/dev/null; }; '
    "counts; sleep 1; counts"
)
ASK_A_PORT = (
    r"""{ printf 'GET %s HTTP/1.0\r\nHost: localhost\r\n\r\n' "$1" >&3; read -rt 3 <&3; echo "read $?"; } """
    '3<>"/dev/tcp/127.0.0.1/$0"'
)
_LAST_STATUS_IN_TIME = 128  # of bash's `read`
_LAST_SECONDS, _LAST_BYTES = 20, 2**18
_MOST_MODELS = 64
_EXEC_TIMEOUT = 25
_FORWARDING_LASTS = 10


class Sources(Value, kw_only=True):
    runtime: Runtime
    driver: Driver
    connect: Connect


def failed(job: Job, run: RunId, at: float, problem: str) -> Reading:
    """What a job gives in place of its reading."""
    if job is Job.PROBE:
        return ProbeReading(run, Probe(Access.CANNOT_TELL, problem, at, is_unanswered=True))
    if job is Job.CHECK:
        return CheckReading(run, at, None)
    return ApiReading(run, at, None, problem) if job is Job.POLL else ActivityReading(run, at, at, None, problem)


class RunSources:
    def __init__(self, sources: Sources, clock: Clock) -> None:
        self._sources, self._runtime, self._clock = sources, sources.runtime, clock
        self._clients: frozenset[str] = frozenset()
        self._call: Call | None = None
        self._notes: dict[str, Any] = {}
        self._exec_retry, self._exec_error = Backoff(first=10, longest=900), SourceError()
        self._forwarding_until = 0.0

    def probe(self, container: Container, *, every_node: bool) -> Reading:
        at, output = self._clock.now(), self._execute(container, probe_script(every_node=every_node))
        return ProbeReading(container.run, read_probe(output, at, container.grant.user_mounts))

    def poll(self, container: Container) -> ApiReading:
        assert container.engine.api
        at = self._clock.now()
        self._call = self._call or self._sources.connect(container)
        try:
            models = container.engine.api.loaded_models(self._call, self._notes)[:_MOST_MODELS]
            named = tuple(replace(model, name=plain(model.name, 400)) for model in models)
            return ApiReading(container.run, at, named, took=self._clock.now() - at)
        except SourceError as error:
            problem, is_unanswered = str(error), isinstance(error, UnansweredError)
        except (LookupError, TypeError, ValueError, AttributeError):
            problem, is_unanswered = f"the answer is not that of {container.engine.name}", False
        self._call = None  # its address may have changed
        return ApiReading(container.run, at, None, problem, is_unanswered)

    def check(self, container: Container, *, pid: int, checks: Sequence[Check]) -> CheckReading:
        """`pid` is that of any of its processes."""
        at, connections = self._clock.now(), read_tables(self._sources.driver.sockets(pid), container.api_port)
        responses = {}
        for check in checks:
            # A runner that has no port is reached through a Unix socket.
            has_a_request = connections.clients and check.process.port in (*connections.ports_in_use, None)
            if (has_a_request or not check.needs_a_request) and (response := self._response(container, check)):
                responses[check.process.id] = response
        return CheckReading(container.run, at, connections, responses)

    def _response(self, container: Container, check: Check) -> Response | None:
        """It asks from inside the container, so that no network and no proxy can be what is silent."""
        if check.process.is_stopped:
            return Response.STOPPED
        command = shlex.join(["timeout", "8", "bash", "-c", ASK_A_PORT, str(check.process.port), check.path])
        with suppress(SourceError):
            if check.process.port and (status := re.search(r"^read (\d+)", self._execute(container, command), re.M)):
                if int(status[1]) <= _LAST_STATUS_IN_TIME:
                    return Response.ANSWERS
                return (
                    Response.OCCUPIED if self._sources.driver.wants_the_cpu(check.process.id.pid) else Response.SILENT
                )
        return None

    def last_lines(self, container: Container, exit_at: float) -> LastLines:
        tail = b""
        with suppress(SourceError):
            for data in self._runtime.log(container, int((exit_at - _LAST_SECONDS) * NANOSECONDS), follow=False):
                tail = (tail + data)[-_LAST_BYTES:]
        return LastLines(container.run, exit_at, *last_words(tail.decode(errors="replace"), container.engine, exit_at))

    def sample(self, container: Container) -> ActivityReading:
        """Reads the counters, and only then the API, since our own call would show as CPU time and traffic."""
        since, busy, problem = self._clock.now(), None, None
        try:
            before = self._usage(container)
            self._clock.sleep(_SAMPLE_SECONDS if container.engine.api else _GENERIC_SAMPLE_SECONDS)
            after, seconds = self._usage(container), self._clock.now() - since
            busy = why_busy(before, after, seconds, container)
            # Docker's statistics have no interfaces for a shared network, and then read 0.
            may_be_receiving = is_receiving(before, after, seconds) or not after.loopback_bytes
            if not busy and container.engine.api and not container.own_network and may_be_receiving:
                busy = "it is receiving data" if self._is_reading(container) else None
            busy = busy or (self._why_waiting(container) if container.engine.api else None)
        except SourceError as error:
            problem = str(error)
            self._clock.sleep(_SAMPLE_SECONDS)
        models = None if busy or not container.engine.api else self.poll(container)
        return ActivityReading(container.run, since, self._clock.now(), busy, problem, models, bool(self._clients))

    def _why_waiting(self, container: Container) -> str | None:
        """A request that another host answers moves no counter. Only its two connections show it."""
        if self._clock.now() >= self._forwarding_until:
            try:
                found = read_connections(self._execute(container, LIST_CONNECTIONS), container.api_port)
            except ForbiddenError:
                return None
            before, self._clients = self._clients, found.clients
            if not (found.clients and found.has_upstream and container.engine.api and container.engine.api.forwards):
                return "a client has just connected" if found.clients - before else None
            self._forwarding_until = self._clock.now() + _FORWARDING_LASTS
        return "it may be passing a request on to a remote model"

    def _execute(self, container: Container, script: str) -> str:
        """Docker cannot remove an exec that hangs or was never started, so after such a one the next must wait."""
        if (at := self._clock.now()) < self._exec_retry.due:
            raise type(self._exec_error)(*self._exec_error.args)
        try:
            output = self._runtime.execute(container, script, _EXEC_TIMEOUT)
        except SourceError as error:
            if isinstance(error, ForbiddenError) or self._clock.now() - at > _EXEC_TIMEOUT - 1:
                self._exec_error = type(error)(*error.args)
                self._exec_retry.fail(self._clock.now())
            raise
        self._exec_retry.reset()
        return output

    def _usage(self, container: Container) -> Usage:
        return self._sources.driver.usage(container) or self._runtime.usage(container)

    def _is_reading(self, container: Container) -> bool:
        """On a shared network the interfaces count other programs too. Its own counters can be read only by exec."""
        with suppress(ForbiddenError):
            counts: defaultdict[str, list[int]] = defaultdict(list)
            output = self._runtime.execute(container, _READ_COUNTERS)
            for file, count in re.findall(r"(/proc/\d+/io) (\d{1,20})", output):
                counts[file].append(int(count))
            return sum(each[-1] - each[0] for each in counts.values()) > DOWNLOAD_BYTES_A_SECOND
        return True
