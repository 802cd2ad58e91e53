"""The questions that the monitor puts to one run of a container. Each blocks, and always gives an answer."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from staygpu_exporter.activity import why_busy
from staygpu_exporter.engines import ENGINES
from staygpu_exporter.engines.engine import Call
from staygpu_exporter.events import (
    Access,
    ApiRead,
    Container,
    Event,
    ForbiddenError,
    Probe,
    Probed,
    Sampled,
    SourceError,
    Usage,
)
from staygpu_exporter.probe import PROBE_SCRIPT, read_probe
from staygpu_exporter.sources.protocols import Connect, Host, Runtime
from staygpu_exporter.text import plain

_SAMPLE_SECONDS = 0.7
_MOST_MODELS = 64
_HANGS_AFTER, _LONGEST_PROBE_PAUSE = 9, 900


class Questions:
    def __init__(self, runtime: Runtime, host: Host, connect: Connect) -> None:
        self._runtime, self._host, self._connect = runtime, host, connect
        self._call: Call | None = None
        self._notes: dict[str, Any] = {}
        self._probe_pause, self._probe_again_at, self._probe_problem = 0, 0.0, ""

    def probe(self, container: Container, suspicions: int = 0) -> Probed:
        at = time.time()
        try:
            probe = read_probe(self._run_probe(container), at)
        except SourceError as error:
            probe = Probe(Access.CANNOT_TELL, str(error), at)
        return Probed(container.name, container.run, probe, suspicions)

    def _run_probe(self, container: Container) -> str:
        """An exec that hangs in the driver, or may not start, can never be removed. So those are repeated ever less."""
        began = time.monotonic()
        if began < self._probe_again_at:
            raise SourceError(self._probe_problem)
        try:
            output = self._runtime.execute(container, PROBE_SCRIPT)
        except SourceError as error:
            if isinstance(error, ForbiddenError) or time.monotonic() - began > _HANGS_AFTER:
                self._probe_pause = min(self._probe_pause * 4 or 1, _LONGEST_PROBE_PAUSE)
                self._probe_again_at, self._probe_problem = time.monotonic() + self._probe_pause, str(error)
            raise
        self._probe_pause = 0
        return output

    def poll(self, container: Container) -> ApiRead:
        assert container.engine
        at = time.time()
        self._call = self._call or self._connect(container)
        try:
            models = ENGINES[container.engine].loaded_models(self._call, self._notes)[:_MOST_MODELS]
            named = tuple(replace(model, name=plain(model.name, 400)) for model in models)
            return ApiRead(container.name, container.run, at, named)
        except SourceError as error:
            problem = str(error)
        except (LookupError, TypeError, ValueError, AttributeError):
            problem = f"the answer is not that of {container.engine}"
        self._call = None  # its address may have changed
        return ApiRead(container.name, container.run, at, None, problem)

    def sample(self, container: Container) -> Iterator[Event]:
        """Once the counters are quiet, the API has the last word. Asking it first would stir them."""
        since, started, busy, problem = time.time(), time.monotonic(), None, None
        try:
            before = self._usage(container)
            time.sleep(_SAMPLE_SECONDS)
            after = self._usage(container)
            busy = why_busy(before, after, time.monotonic() - started, own_network=container.own_network)
        except SourceError as error:
            problem = str(error)
            time.sleep(_SAMPLE_SECONDS)
        if not busy:
            yield self.poll(container)
        yield Sampled(container.name, container.run, since, time.time(), busy, problem)

    def _usage(self, container: Container) -> Usage:
        return self._host.usage(container) or self._runtime.usage(container)
