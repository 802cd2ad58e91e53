"""Reads NVML and the process table."""

import threading
from collections.abc import Sequence
from contextlib import closing

from staygpu_exporter.gpus.nvidia.join import join
from staygpu_exporter.gpus.nvidia.nvml import Nvml, library_was_replaced
from staygpu_exporter.host.processes import ProcessTable, command_line, start_of, usage_of
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import HostReading, Runner, Usage

_MOST_RUNNERS = 64


class NvidiaDriver:
    def __init__(self) -> None:
        self._nvml, self._table = Nvml(), ProcessTable()
        self._fresh_nvml, self._fresh_lock = Nvml(), threading.Lock()
        self._table_lock = threading.Lock()

    def read(self, containers: Sequence[Container]) -> HostReading:
        reading, owners = self._nvml.read(), self._owners()
        runners: dict[str, list[Runner]] = {}
        engines = {container.id: container.engine for container in containers}
        for pid, owner in owners.items():
            if owner in engines:
                found = runners.setdefault(owner, [])
                if (arguments := engines[owner].runner(command_line(pid))) and (started_at := start_of(pid)):
                    found += [Runner(pid, started_at, arguments)] * (len(found) < _MOST_RUNNERS)
        return join(reading, owners, runners)

    def read_anew(self) -> HostReading:
        if library_was_replaced():
            problem = "the host's driver was replaced; reboot the host or, if its version is the same, restart staygpu"
            return HostReading(problem=problem, driver_fault=Cause.DRIVER_MISMATCH)
        with self._fresh_lock, closing(self._fresh_nvml) as nvml:
            return nvml.read().host

    def usage(self, container: Container) -> Usage | None:
        return usage_of([pid for pid, owner in self._owners().items() if owner == container.id])

    def close(self) -> None:
        self._nvml.close()

    def _owners(self) -> dict[int, str]:
        with self._table_lock:
            return self._table.scan()
