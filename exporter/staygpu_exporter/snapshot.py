"""What the monitor publishes. Nothing in it changes afterwards, so any thread may read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from staygpu_exporter.assessment import Assessment
from staygpu_exporter.counts import Counts
from staygpu_exporter.events import HostRead, Listed
from staygpu_exporter.vocabulary import Cause, State


@dataclass(frozen=True)
class Incident:
    """A time during which a container had one fault."""

    container: str
    cause: Cause
    state: State  # the worst that it reached
    summary: str
    began: float
    ended: float | None = None


@dataclass(frozen=True)
class Snapshot:
    at: float = 0.0
    listed: Listed | None = None  # None until the source has first answered
    host: HostRead | None = None
    holders: Mapping[tuple[str, str], int] = field(default_factory=dict)  # bytes by container name and GPU
    xids: Mapping[tuple[str, int], int] = field(default_factory=dict)  # counts by GPU and code
    assessments: tuple[Assessment, ...] = ()
    counts: Mapping[str, Counts] = field(default_factory=dict)  # of the containers whose backlog has been read
    incidents: tuple[Incident, ...] = ()  # oldest first
