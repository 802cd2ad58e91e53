"""Joins NVML's processes with the process table: who holds the VRAM, and how much each runner has."""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from staygpu_exporter.gpus.nvidia.nvml import Nvml, library_was_replaced
from staygpu_exporter.host.processes import ProcessTable, command_line, usage_of
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import HostReading, Runner, Usage


class NvidiaDriver:
    def __init__(self) -> None:
        self._nvml, self._table = Nvml(), ProcessTable()
        self._fresh_nvml, self._fresh_lock = Nvml(), threading.Lock()
        self._table_lock = threading.Lock()

    def read(self, containers: Sequence[Container]) -> HostReading:
        reading = self._nvml.read()
        owners = self._owners()
        holders: Counter[tuple[str, str]] = Counter()
        vram: Counter[int] = Counter()
        # A runner that NVML omits holds no VRAM, but only if NVML's list is complete and uses our PID namespace.
        list_is_whole = bool(reading.processes)
        for gpu, processes in reading.processes.items():
            list_is_whole &= processes is not None
            for pid, size in (processes or {}).items():
                if pid in owners and size is not None:
                    holders[owners[pid], gpu] += size
                    vram[pid] += size
                else:
                    list_is_whole = False

        runners: dict[str, tuple[Runner, ...]] = {}
        engines = {container.id: container.engine for container in containers}
        for pid, owner in owners.items():
            if owner in engines:
                runners.setdefault(owner, ())
                if arguments := engines[owner].runner(command_line(pid)):
                    runners[owner] += (Runner(pid, arguments, vram[pid] if list_is_whole or vram[pid] else None),)
        return replace(reading.host, holders=holders, runners=runners)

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
