"""A server's processes and connections, by which staygpu judges whether its work moves on."""

from collections.abc import Mapping
from enum import Enum, auto

from staygpu_exporter.model.value import Count, Value


class ProcessId(Value):
    """The start tells a process from a later one with the same pid."""

    pid: Count
    inner_pid: Count  # inside its container
    start_ticks: Count  # since the boot


class Role(Enum):
    SERVER = auto()
    RUNNER = auto()  # a child of the server
    ORPHAN = auto()  # a runner whose server has ended


class Process(Value, kw_only=True):
    id: ProcessId
    role: Role
    cpu_seconds: float = 0.0
    disk_faults: int = 0  # pages that it has had to wait for
    is_stopped: bool = False  # by a signal
    model: str | None = None
    port: int | None = None
    vram: int = 0


class Vitals(Value):
    """Of one container. They cost little, so they are read along with NVML."""

    processes: tuple[Process, ...]
    loopback_bytes: int = 0
    connections: int = 0  # over TCP, in its network namespace
    workers_cpu_seconds: float = 0.0  # for an engine that has workers


class Connections(Value, kw_only=True):
    """Those of a server that lead out of its container, and the ports inside it that are in use."""

    clients: frozenset[str] = frozenset()  # their addresses
    senders: frozenset[str] = frozenset()  # those of them on other hosts that have sent anything
    has_a_slow_reader: bool = False  # a client has not taken what was sent to it
    has_upstream: bool = False  # it is itself a client of another host
    ports_in_use: frozenset[int] = frozenset()


class Check(Value):
    """A GET to a process's own port, which changes nothing."""

    process: Process
    path: str
    needs_a_request: bool  # it is made only while the server holds a connection to that process for a client


class Response(Enum):
    ANSWERS = auto()
    STOPPED = auto()
    SILENT = auto()  # no answer, and none of its threads wants the CPU
    OCCUPIED = auto()  # no answer, as from one that is starved, deep in a batch, or spinning


Responses = Mapping[ProcessId, Response]
