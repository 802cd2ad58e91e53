"""Something worth telling. Each step of the loop hands its changes to every sink."""

from collections.abc import Callable, Mapping
from typing import Literal

from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.value import Count, Seconds, Value
from staygpu_exporter.model.vocabulary import State

Level = Literal["info", "warning", "error"]


class Change(Value):
    pass


class Notice(Change, kw_only=True):
    """A line for the sidecar's own log."""

    text: str
    level: Level = "info"
    container: str | None = None
    details: Mapping[str, object] = {}


class Incident(Value, kw_only=True):
    """A time during which one run of a container had one fault.

    Its times are wall times by the clock as it stood at its start, so their differences hold if the clock is set.
    """

    container: str
    run: RunId
    cause: Cause
    state: State  # the worst that it reached
    summary: str
    began: Seconds
    proven_after: Seconds = 0.0  # a hang is dated back to its first sign
    ended: Seconds | None = None
    models: tuple[str, ...] = ()  # those that it slowed
    slow: tuple[tuple[Seconds, Seconds], ...] = ()  # the spans in which it was seen to slow a model
    requests_on_cpu: Count = 0
    holders: tuple[tuple[str, Count], ...] = ()  # of VRAM at its start, by name and bytes
    skew: float = 0.0  # of its times against loop time

    @property
    def slow_since(self) -> float | None:
        return self.slow[0][0] if self.slow else None

    @property
    def key(self) -> str:
        return f"{self.run.container[:12]}/{self.cause}/{self.began}"


class IncidentChange(Change):
    """An incident has begun, has changed, or has ended."""

    incident: Incident
    is_new: bool = False


Sink = Callable[[Change], None]
