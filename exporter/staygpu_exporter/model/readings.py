"""What the sources report. Everything here is frozen, so it can cross threads."""

from collections.abc import Mapping
from enum import StrEnum

from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.facts import LogEntry, RunnerArguments
from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.value import Value
from staygpu_exporter.model.work import Connections, Responses, Vitals

HOST = "(host)"  # holds the VRAM of processes outside containers
THROTTLE_BITS = {"heat": 0x20 | 0x40, "power_supply": 0x80}
_UNDER_LOAD = 0.2
Holders = Mapping[tuple[str, str], int]  # bytes of VRAM, by holder and GPU


class Access(StrEnum):
    OPEN = "open"
    DENIED = "denied"
    BROKEN = "broken"  # the driver refuses, which no restart changes
    CANNOT_TELL = "cannot_tell"


class Probe(Value):
    access: Access
    detail: str = ""
    at: float = 0.0  # when it began
    mounted: frozenset[str] | None = None  # the NVIDIA nodes that are bind mounts, where it could tell
    has_no_nodes: bool = False  # the shell ran and found no /dev/nvidiactl, as on WSL2
    is_unanswered: bool = False  # the shell gave no answer, which the next try may get

    @property
    def opens(self) -> bool | None:
        return None if self.access is Access.CANNOT_TELL else self.access is Access.OPEN


class Usage(Value):
    """A container's counters at one moment."""

    cpu_seconds: Mapping[int, float]  # by process
    loopback_bytes: int = 0
    received_bytes: int = 0
    sent_bytes: int = 0


class Gpu(Value, kw_only=True):
    """A reading that the card does not give is None."""

    uuid: str
    index: int
    name: str
    driver: str
    memory_used: int | None = None
    memory_free: int | None = None
    memory_total: int | None = None
    utilization: float | None = None
    temperature: int | None = None
    power: float | None = None
    minor: int | None = None  # the number of its node in /dev
    slowdowns: int | None = None  # NVML's mask of the reasons for its present clocks

    @property
    def is_under_load(self) -> bool:
        return (self.utilization or 0) >= _UNDER_LOAD

    @property
    def throttled_by(self) -> list[str] | None:
        """An idle card may report any reason, and one under load is normally at its power cap."""
        if self.slowdowns is None:
            return None
        return [reason for reason, bits in THROTTLE_BITS.items() if self.slowdowns & bits and self.is_under_load]

    def is_named(self, name: str) -> bool:
        """As in a container's request: by its index, or by the start of its UUID."""
        return name == str(self.index) or (name[:4].upper() == "GPU-" and self.uuid.lower().startswith(name.lower()))


class Runner(Value):
    """A process that runs a model. Its pid and its start tell it from every other."""

    pid: int
    started_at: float
    arguments: RunnerArguments
    vram: int | None = None  # None where NVML cannot say
    workers: tuple[int, ...] = ()  # the pids that hold its VRAM, beside its own
    measured_at: float = 0.0  # this and the next are added when readings are folded
    shrank_at: float = 0.0  # when it last gave up much of its VRAM


class Cursor(Value):
    """A place in a log."""

    stamp: int = 0  # in nanoseconds
    repeats: int = 0  # lines read since the first one with that timestamp, itself included


class Reading(Value):
    """The base class. A bare one carries nothing, and only wakes the loop."""


class Listing(Reading, kw_only=True):
    """The runtime's answer, or its problem."""

    at: float = 0.0  # when it was asked
    watched: tuple[Container, ...] = ()
    dead_and_removed: tuple[Container, ...] = ()  # servers with --rm that have died in the last minutes
    names: Mapping[str, str] = {}  # of every container, by id
    clients: Mapping[str, str] = {}  # the same names, by address
    own: Container | None = None  # the sidecar's
    own_comes_back: bool = False  # the runtime would start the sidecar again if it exited
    left_out: tuple[str, ...] = ()  # the running containers that have an NVIDIA GPU and are not watched
    opted_out: tuple[str, ...] = ()  # the same, but by their label, so that nobody needs to be told
    warnings: tuple[str, ...] = ()
    missing: str | None = None  # what was asked for and not found
    problem: str | None = None


class ContainerUpdated(Reading):
    """Someone changed a container's limits, which takes the GPU from it."""

    name: str


class HostReading(Reading, kw_only=True):
    """NVML and the process table at one moment."""

    at: float = 0.0
    gpus: tuple[Gpu, ...] = ()
    holders: Holders = {}  # by container id, or HOST
    runners: Mapping[str, tuple[Runner, ...]] = {}  # by id, for the containers in view
    vitals: Mapping[str, Vitals] = {}  # the same
    containers: frozenset[str] = frozenset()  # the ids of those whose processes were looked for
    xids: tuple[tuple[str, int], ...] = ()  # new ones, by GPU
    problem: str | None = None
    driver_fault: Cause | None = None  # set where the problem is the host's, not the sidecar's
    driver_detail: str = ""  # of that fault, where the cards still give readings
    broken_card: str | None = None  # what is wrong with one card, while others answer
    needs_a_reboot: bool = False  # a card has fallen off the bus, or needs a reset
    hung: bool = False
    own_access_lost: bool = False


class RunReading(Reading):
    run: RunId


class LogReading(RunReading):
    entries: tuple[LogEntry, ...]
    cursor: Cursor | None  # None for lines that were counted before, and only rebuild the state


class LogStatus(RunReading):
    """The backlog has been read, or it cannot be."""

    problem: str | None = None
    missed_lines: bool = False  # rotation took some between two connections


class ProbeReading(RunReading):
    probe: Probe


class WatchdogReading(RunReading):
    """What the watchdog has learnt."""

    guarded: bool = False
    trial_found_a_card: bool = False  # a trial of the same server did
    failed_move_at: float = 0.0  # when its last move began, if that failed
    killed_at: float = 0.0  # when it last set out to kill a runner
    is_restarting: bool = False  # it has asked for this run's end
    resumed_at: float = 0.0


class ApiReading(RunReading):
    at: float
    models: tuple[Served, ...] | None
    problem: str | None = None
    is_unanswered: bool = False  # the connection was accepted
    took: float = 0.0


class CheckReading(RunReading):
    at: float
    connections: Connections | None  # None where they cannot be read
    responses: Responses = {}  # of the processes that could be checked


class LastLines(RunReading):
    """What the log shows just before an exit."""

    exit_at: float
    fault: Fault | None = None
    line: str = ""


class ActivityReading(RunReading):
    """Whether the server was working between two moments."""

    since: float
    at: float
    busy: str | None
    problem: str | None = None
    models: ApiReading | None = None  # asked for only if the counters were quiet
    has_clients: bool = False
