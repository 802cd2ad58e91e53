"""The host's processes, by container. Without the host's PID namespace, only the sidecar's own are in view."""

import os
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import psutil

from staygpu_exporter.clock import BOOTED_AT
from staygpu_exporter.model.grant import Mount
from staygpu_exporter.model.readings import HOST, Usage

_CONTAINER_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")
_INTERFACE = re.compile(r"^ *([^\s:]+): *(\d{1,20})(?: +\d+){7} +(\d{1,20}) ", re.MULTILINE)


@cache
def own_container_id() -> str | None:
    """Read from the source of the /etc/hostname mount, since the cgroup reads "/" and the hostname can be set."""
    with suppress(OSError):
        for mount in Path("/proc/self/mountinfo").read_text(errors="replace").splitlines():
            if " /etc/hostname " in mount and (ids := _CONTAINER_ID.findall(mount)):
                return str(ids[-1])
    return None


def _innermost_id(pid: int) -> str | None:
    """None if there is no such process."""
    try:
        return str([HOST, *_CONTAINER_ID.findall(Path(f"/proc/{pid}/cgroup").read_text(errors="replace"))][-1])
    except OSError:
        return None


def cgroup_of(pid: int, container_id: str) -> str | None:
    """None unless that process is in view, and is that container's. The sidecar's own cgroup reads as the root."""
    with suppress(OSError):
        cgroup = Path(f"/proc/{pid}/cgroup").read_text(errors="replace")
        is_ours = container_id == own_container_id() and cgroup == Path("/proc/self/cgroup").read_text(errors="replace")
        return cgroup if is_ours or (container_id and container_id in cgroup) else None
    return None


def device_mounts(pid: int, container_id: str) -> tuple[Mount, ...] | None:
    """The kernel's own account of what is mounted under a container's /dev."""
    with suppress(OSError):
        rows = [line.split() for line in Path(f"/proc/{pid}/mountinfo").read_text(errors="replace").splitlines()]
        if cgroup_of(pid, container_id):  # checked afterwards, in case the pid was reused meanwhile
            return tuple(Mount(row[3], row[4]) for row in rows if row[4].startswith("/dev/"))
    return None


class ProcessTable:
    def __init__(self) -> None:
        self._outer = _innermost_id(1)  # the host may itself be a container
        self._settled: dict[int, str] = {}
        self._seen: set[int] = set()

    def scan(self) -> dict[int, str]:
        """Each process's container id, or HOST. It is cached once seen twice, as runc moves a new process."""
        owners = {}
        for pid in psutil.pids():
            if owner := self._settled.get(pid) or _innermost_id(pid):
                owners[pid] = HOST if owner == self._outer else owner
        self._settled = {pid: owner for pid, owner in owners.items() if pid in self._seen}
        self._seen = set(owners)
        return owners


def command_line(pid: int) -> str:
    return read_proc(pid, "cmdline").replace("\0", " ").strip()


class Stat(NamedTuple):
    state: str
    parent: int
    disk_faults: int
    cpu_seconds: float
    start_ticks: int

    @property
    def started_at(self) -> float:
        """In loop time. psutil gives only a wall time, which moves when the clock is set."""
        return BOOTED_AT + self.start_ticks / _TICKS_A_SECOND


def stat_of(pid: int | str) -> Stat | None:
    with suppress(IndexError):
        row = read_proc(pid, "stat").rpartition(")")[2].split()
        return Stat(row[0], int(row[1]), int(row[9]), (int(row[11]) + int(row[12])) / _TICKS_A_SECOND, int(row[19]))
    return None


def inner_pid_of(pid: int) -> int:
    """Its pid in its own PID namespace."""
    found = re.search(r"^NSpid:.*\s(\d+)$", read_proc(pid, "status"), re.MULTILINE)
    return int(found[1]) if found else pid


def wants_the_cpu(pid: int) -> bool:
    """Whether any of its threads runs, or waits for its turn."""
    threads = (stat_of(f"{pid}/task/{task.name}") for task in Path(f"/proc/{pid}/task").glob("*"))
    return any(thread and thread.state == "R" for thread in threads)


def read_proc(pid: int | str, name: str) -> str:
    """Empty once the process has ended."""
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
        return file.readall().decode(errors="replace")
    return ""


def tcp_tables(pid: int | str) -> str:
    """Of that process's network namespace."""
    return read_proc(pid, "net/tcp") + read_proc(pid, "net/tcp6")


def usage_of(pids: list[int]) -> Usage | None:
    cpu_seconds, interfaces = {}, ""
    for pid in pids:
        if stat := stat_of(pid):
            cpu_seconds[pid], interfaces = stat.cpu_seconds, interfaces or read_proc(pid, "net/dev")
    return Usage(cpu_seconds, *read_interfaces(interfaces)) if cpu_seconds else None


def read_interfaces(table: str) -> tuple[int, int, int]:
    """Bytes on the loopback, and bytes received and sent elsewhere, from /proc/net/dev."""
    loopback = received = sent = 0
    for name, incoming, outgoing in _INTERFACE.findall(table):
        if name == "lo":
            loopback += int(incoming)
        else:
            received, sent = received + int(incoming), sent + int(outgoing)
    return loopback, received, sent
