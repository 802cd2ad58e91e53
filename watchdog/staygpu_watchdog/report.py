"""What the watchdog publishes after each step. Nothing in it changes afterwards."""

from collections.abc import Mapping

from staygpu_exporter.model.change import Change
from staygpu_exporter.model.job import Wanted
from staygpu_exporter.model.readings import WatchdogReading
from staygpu_exporter.model.value import Value
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.guarding import Guarding
from staygpu_watchdog.policy.decision import Decision
from staygpu_watchdog.store.history import HistoryFile
from staygpu_watchdog.store.journal import JournalFile
from staygpu_watchdog.store.pause import Pause


class Report(Value, kw_only=True):
    mode: str = "restart"
    decisions: Mapping[str, Decision] = {}
    journal: JournalFile = JournalFile(None)
    guards: Mapping[str, Guarding] = {}  # of the running containers that are exposed
    guard_outcomes: Mapping[str, Mapping[Outcome, int]] = {}
    pause: Pause = Pause()
    journal_problem: str | None = None
    journal_notice: str | None = None
    own: Decision | None = None  # about the sidecar itself, while it lacks the GPU
    wanted: Wanted = frozenset()
    readings: tuple[WatchdogReading, ...] = ()
    must_exit: bool = False
    history: HistoryFile = HistoryFile()  # this and the next two come from the loop's sinks
    notifications: Mapping[str, int] = {}  # counts by outcome
    sink_problems: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()  # since the last report
