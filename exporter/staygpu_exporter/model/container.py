"""A watched container, in one run."""

import math
from collections.abc import Callable

from staygpu_exporter.model.engine import Call, Engine
from staygpu_exporter.model.grant import Grant, Platform
from staygpu_exporter.model.value import Count, Seconds, Value


class RunId(Value):
    """One run of one container. Observations are dropped when the container starts again."""

    container: str  # survives a restart, and changes when the container is created again
    started: str


class Dependent(Value):
    """A container that shares a namespace with another's run, and so is cut off by that one's restart."""

    name: str
    may_restart: bool


class Exit(Value):
    """An end of a run that nobody asked for."""

    at: Seconds
    code: Count


def is_a_death(exit_code: int) -> bool:
    """130 and 143 follow SIGINT and SIGTERM, which somebody has sent."""
    return exit_code > 0 and exit_code not in (130, 143)


class Container(Value, kw_only=True):
    name: str
    run: RunId
    running: bool
    engine: Engine
    wants_gpu: bool  # an NVIDIA one
    id: str = ""  # as it appears in the cgroup of its processes
    other_gpu: bool = False  # it is given another vendor's
    cpu_only: bool = False  # by a flag or a variable
    started_at: float = 0.0
    stopped_at: float | None = None  # None while it runs or is paused
    exits: tuple[Exit, ...] = ()  # the latest that the runtime knows of, in any of its runs
    stop_asked_at: float = 0.0
    start_error: str | None = None  # why its last start failed, if that is about the GPU and it is meant to run
    memory_limit: int = 0
    oom_killed_at: float = 0.0  # when the kernel last killed one of its processes for lack of RAM
    log_since: int = 0  # nanoseconds; earlier lines belong to earlier runs
    tty: bool = False
    own_network: bool = True  # otherwise its traffic counters are shared with others
    api_urls: tuple[str, ...] = ()
    api_port: int | None = None  # on its own loopback
    keep_alive: float = math.inf  # its server's default
    most_models: int = 0
    names_its_server: bool = True  # its command does. Otherwise a script may start one, or a person by exec.
    mode: str | None = None  # from its label
    unrestartable: str | None = None  # the reason
    stops_within: float = 25.0  # seconds from asking for a restart to the end of the run
    grant: Grant = Grant()
    platform: Platform = Platform()
    pid: int = 0  # of its first process, on the host
    only_by_watch_all: bool = False
    doubtful_label: str | None = None  # a value of staygpu.watch that is neither yes nor no
    dependents: tuple[Dependent, ...] = ()  # each after the one that it depends on


Connect = Callable[[Container], Call]
