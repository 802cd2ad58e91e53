"""Joins NVML's processes with the process table: who holds the VRAM, and how much each runner has. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence

from staygpu_exporter.gpus.nvidia.nvml import NvmlReading
from staygpu_exporter.model.readings import HostReading, Runner
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.work import Vitals
from staygpu_exporter.text import MIB

_IDLE_USE = 128 * MIB

Family = tuple[Sequence[Runner], Vitals]


def join(reading: NvmlReading, owners: Mapping[int, str], families: Mapping[str, Family]) -> HostReading:
    """`owners` has each process's container, and `families` the processes of each container that is in view."""
    holders: Counter[tuple[str, str]] = Counter()
    vram: Counter[int] = Counter()
    # A runner that NVML omits holds no VRAM, but only if NVML's list is complete and uses our PID namespace.
    is_complete = bool(reading.host.gpus) and not reading.host.broken_card
    for gpu in reading.host.gpus:
        processes = reading.processes.get(gpu.uuid)
        is_idle = gpu.memory_used is not None and gpu.memory_used < _IDLE_USE
        is_complete &= processes is not None and (bool(processes) or is_idle)
        for pid, size in (processes or {}).items():
            is_complete &= pid in owners
            vram[pid] += size or 0  # WSL2 gives None, and some drivers 0 outside the host's namespace
            holders += {(owners[pid], gpu.uuid): size or 0} if pid in owners else {}

    def measured(runner: Runner) -> Runner:
        held = [vram[pid] for pid in (runner.pid, *runner.workers) if pid in vram]
        return replace(runner, vram=sum(held) or (0 if is_complete and not held else None))

    def with_vram(vitals: Vitals) -> Vitals:
        return replace(vitals, processes=tuple(replace(each, vram=vram[each.id.pid]) for each in vitals.processes))

    return replace(
        reading.host,
        holders=holders,
        runners={owner: tuple(map(measured, runners)) for owner, (runners, _) in families.items()},
        vitals={owner: with_vram(vitals) for owner, (_, vitals) in families.items()},
    )
