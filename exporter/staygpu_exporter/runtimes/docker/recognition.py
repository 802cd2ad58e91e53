"""Knows a server inside another program's image, by its processes or its first log lines."""

import re
import time
from collections.abc import Sequence
from contextlib import closing, suppress

from staygpu_exporter.engines.catalog import ENGINES, engine_of, scanner
from staygpu_exporter.engines.generic import GENERIC
from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.engine import Engine
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.facts import ServerStarted
from staygpu_exporter.runtimes.docker.answers import Details, Processes
from staygpu_exporter.runtimes.docker.api import DockerApi, container_path
from staygpu_exporter.text import stamp_seconds

_STARTS_WITHIN = 120
_PAUSE = 2
_FIRST_BYTES = 2**16
_WRAPPER = re.compile(r"(?:\S*/)?(?:(?:ba|da)?sh|tini|docker-init|dumb-init|sleep)(?: |$)")


class Recognizer:
    """Looks once at an old run, and again and again at a young one, whose server may be yet to start."""

    def __init__(self, api: DockerApi) -> None:
        self._api = api
        self._found: dict[RunId, tuple[Engine, float]] = {}  # and when it last looked

    def engines_in(self, containers: Sequence[Details]) -> dict[RunId, Engine]:
        before, self._found, now = self._found, {}, time.time()
        for details in containers:
            engine, looked_at = before.get(details.run, (GENERIC, 0))
            is_young = looked_at - (stamp_seconds(details.state.started_at) or 0) < _STARTS_WITHIN
            if not engine.is_known and details.state.running and is_young and abs(now - looked_at) > _PAUSE:
                engine, looked_at = self._by_processes(details) or self._by_log(details) or GENERIC, now
            self._found[details.run] = engine, looked_at
        return {run: engine for run, (engine, _) in self._found.items()}

    def _by_processes(self, details: Details) -> Engine | None:
        with suppress(SourceError):
            rows = self._api.get(container_path(details.id, "top"), Processes).processes
            engines = {engine_of(command=row[-1]) for row in rows if row and not _WRAPPER.match(row[-1])}
            # A llama-server beside another program is that one's child, as in llama-swap, and comes and goes.
            servers = engines if len(engines) == 1 else {each for each in engines if not each.is_runner}
            return next((engine for engine in ENGINES if engine in servers and engine.is_known), None)
        return None

    def _by_log(self, details: Details) -> Engine | None:
        started, start = int(stamp_seconds(details.state.started_at) or 0), b""
        query = {"since": started, "until": started + _STARTS_WITHIN}
        with suppress(SourceError), closing(self._api.log(details.id, query, tty=details.config.tty)) as log:
            while len(start) < _FIRST_BYTES and (data := next(log, None)) is not None:
                start += data
        entries = scanner().scan(start.decode(errors="replace"))
        starters = (each.engine for each in entries if isinstance(each.fact, ServerStarted))
        return next((engine for engine in starters if engine and engine.searches_at_start), None)
