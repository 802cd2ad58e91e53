"""Reads NVML and the process table."""

import threading
from collections.abc import Sequence
from contextlib import closing

from staygpu_exporter.gpus.nvidia.child import ChildContainers
from staygpu_exporter.gpus.nvidia.join import join
from staygpu_exporter.gpus.nvidia.nvml import Nvml, NvmlReading, library_was_replaced
from staygpu_exporter.host.processes import ProcessTable, command_line, start_of, usage_of
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import HostReading, Runner, Usage

_MOST_RUNNERS = 64


class NvidiaDriver:
    def __init__(self, containers: ChildContainers | None = None) -> None:
        """With `containers`, a sidecar that has no NVML of its own reads it in one of those."""
        self.nvml, self._table, self._containers = Nvml(), ProcessTable(), containers
        self._fresh_nvml, self._fresh_lock = Nvml(), threading.Lock()
        self._table_lock = threading.Lock()

    def read(self, containers: Sequence[Container]) -> HostReading:
        reading, owners = self._read_nvml(containers), self._owners()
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
            nvml.retry.reset()
            return nvml.read().host

    def usage(self, container: Container) -> Usage | None:
        return usage_of([pid for pid, owner in self._owners().items() if owner == container.id])

    def close(self) -> None:
        self.nvml.close()

    def _read_nvml(self, watched: Sequence[Container]) -> NvmlReading:
        if self._containers and self._containers.follow(watched):
            self.nvml.retry.reset()
        reading = self.nvml.read()
        if not (reading.lacks_the_library and self._containers):
            return reading
        self.nvml.close()
        self.nvml, self._fresh_nvml = Nvml(self._containers.start), Nvml(self._containers.start)
        return self.nvml.read()

    def _owners(self) -> dict[int, str]:
        with self._table_lock:
            return self._table.scan()
