"""The kinds of background job that a decision about a container can call for."""

from collections.abc import Set
from enum import Enum, auto


class Job(Enum):
    LIST = auto()  # ask the runtime often, as the container is about to stop or start
    READ_HOST = auto()  # read NVML and the processes now
    PROBE = auto()
    POLL = auto()  # ask its API for its models
    SAMPLE = auto()  # measure whether it is working, and then poll
    CHECK = auto()  # see whether work is pending, and whether the processes that should do it respond
    PREFLIGHT = auto()  # this and the rest are the watchdog's own
    TRY_DISCOVERY = auto()
    MOVE_BACK = auto()
    KILL_RUNNER = auto()
    START = auto()
    RESTART = auto()


Wanted = Set[tuple[str, Job]]  # what the watchdog asks of the monitor beyond its routine, by container name
