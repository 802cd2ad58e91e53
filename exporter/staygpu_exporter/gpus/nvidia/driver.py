"""Reads NVML and the process table."""

import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing

from staygpu_exporter.gpus.nvidia.child import ChildContainers
from staygpu_exporter.gpus.nvidia.join import join
from staygpu_exporter.gpus.nvidia.nvml import Nvml, NvmlReading
from staygpu_exporter.host.family import read_family
from staygpu_exporter.host.processes import ProcessTable, tcp_tables, usage_of, wants_the_cpu
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import HostReading, Usage
from staygpu_exporter.model.value import replace

_NEW_SESSION_EVERY, _NEW_CONTAINER_EVERY = 240, 3600


class NvidiaDriver:
    def __init__(self, containers: ChildContainers | None = None) -> None:
        """With `containers`, a sidecar that has no NVML of its own reads it in one of those."""
        self.nvml, self._table, self._containers = Nvml(), ProcessTable(), containers
        self._fresh_nvml, self._fresh_lock = Nvml(), threading.Lock()
        self._table_lock = threading.Lock()
        self._renewed_at, self._mismatch, self._library_was_replaced = time.monotonic(), "", False

    def read(self, containers: Sequence[Container]) -> HostReading:
        reading, owners = self._read_nvml(containers), self._owners()
        pids = defaultdict(list)
        for pid, owner in owners.items():
            pids[owner].append(pid)
        families = {each.id: read_family(pids[each.id], each) for each in containers if each.id in pids}
        host = join(reading, owners, families)
        if host.gpus and (mismatch := self._find_a_mismatch()):
            return replace(host, driver_fault=Cause.DRIVER_MISMATCH, driver_detail=mismatch)
        return host

    def _find_a_mismatch(self) -> str:
        """After an upgrade, an open session goes on answering with the old library.

        A session that takes a container is costly, so that mostly waits until the host has deleted that library.
        """
        was_replaced, knew_that = self.nvml.library_was_replaced, self._library_was_replaced
        self._library_was_replaced = was_replaced
        is_routine = self.nvml.is_apart and not (was_replaced or self._mismatch)
        is_due = time.monotonic() - self._renewed_at >= (_NEW_CONTAINER_EVERY if is_routine else _NEW_SESSION_EVERY)
        if is_due or (was_replaced and not knew_that):
            self._renewed_at, fresh = time.monotonic(), self.read_anew()
            if fresh.driver_fault is Cause.DRIVER_MISMATCH or fresh.gpus:
                self._mismatch = fresh.problem or ""
            elif was_replaced and knew_that:  # the first try may have come in the middle of an installation
                self._mismatch = f"the host's driver was replaced, and {fresh.problem}"
            if fresh.gpus and was_replaced:  # the same version was installed again
                self.nvml.close()
                self._library_was_replaced = False
        return self._mismatch

    def read_anew(self) -> HostReading:
        with self._fresh_lock, closing(self._fresh_nvml) as nvml:
            nvml.retry.reset()
            host = nvml.read().host
            if not nvml.library_was_replaced:
                return host
        problem = "the host's driver was replaced; reboot the host or, if its version is the same, restart staygpu"
        return HostReading(problem=problem, driver_fault=Cause.DRIVER_MISMATCH)

    def usage(self, container: Container) -> Usage | None:
        return usage_of([pid for pid, owner in self._owners().items() if owner == container.id])

    def sockets(self, pid: int) -> str:
        return tcp_tables(pid)

    def wants_the_cpu(self, pid: int) -> bool:
        return wants_the_cpu(pid)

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
