"""What a run's log has shown, and when."""

from typing import NamedTuple

from staygpu_exporter.engines import cuda
from staygpu_exporter.interpret.load import Load
from staygpu_exporter.interpret.reloads import Reloads
from staygpu_exporter.interpret.server_log import ServerLog
from staygpu_exporter.model import facts
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.counts import Counts
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.installation import Installation
from staygpu_exporter.model.readings import LogStatus
from staygpu_exporter.observe.first_discovery import FirstDiscovery

_SUSPICIOUS = (facts.ContextError, facts.CudaInitFailed, facts.RefreshFailed)


class TimedLoad(NamedTuple):
    load: Load
    began_at: float
    ended_at: float


class LogHistory:
    """A time is that of a line, unless it is when staygpu read one."""

    def __init__(self, container: Container) -> None:
        installation = Installation(install="container", vendor="nvidia" if container.wants_gpu else None)
        self.server, engine = ServerLog(container.engine, installation), container.engine
        self.first_discovery = FirstDiscovery(container.started_at)
        self.reloads = Reloads(container.keep_alive, container.most_models)
        # Another program's log is followed from now on only, so its earlier use of the GPU is taken as given.
        self.backlog_read = not engine.logs_loads
        self.server.run.had_cuda = container.wants_gpu and not engine.logs_loads
        self.problem: str | None = None
        self.has_access_lines = False
        self.load_ended_at: dict[str | None, float] = {}  # by model, like the next two
        self.load_began_at: dict[str | None, float] = {}
        self.fault_at: dict[str | None, float] = {}
        self._began_at = self.load_line_at = self.unloaded_at = 0.0
        # When staygpu read: any line, a reason to probe, a loss, a load that a loss explains, and a load or an unload.
        self.read_at = self.suspected_at = self.loss_at = self.fallback_at = self.changed_at = 0.0
        self.gap_at = 0.0  # when it found that rotation had taken lines unread

    @property
    def shows_the_server(self) -> bool:
        """What is started by exec does not write to the container's log."""
        return self.has_access_lines or self.server.run.start_is_logged or bool(self.server.run.loads)

    def add_status(self, status: LogStatus, now: float) -> None:
        self.backlog_read, self.problem = True, status.problem
        self.gap_at = now if status.missed_lines else self.gap_at

    def add(self, entry: LogEntry, counts: Counts, at: float, now: float) -> list[TimedLoad]:
        """Gives the loads that this line ends."""
        fact, loads, self.read_at = entry.fact, [], now
        self.first_discovery.read(entry)
        self.reloads.add_entry(entry, at)
        for event in self.server.read(entry):
            if isinstance(event, Load):
                ends_here = isinstance(fact, facts.LoadFinished | facts.LoadFailed)
                loads.append(TimedLoad(event, self._began_at, at if ends_here else self.load_line_at))
                self._add_load(loads[-1], counts, now)
            elif isinstance(event, Fault) and event.cause is Cause.GPU_ACCESS_LOST:
                self.loss_at = self.suspected_at = now
            elif isinstance(event, Fault):
                faults = self.server.run.faults
                self.fault_at = {key: at if faults[key] is event else self.fault_at.get(key, at) for key in faults}
        match fact:
            case facts.AccessLines():
                self.has_access_lines = True
            case facts.LoadBegan():
                self._began_at = at
            case facts.ModelUnloaded():
                self.changed_at, self.unloaded_at = now, at
            case facts.ContextError():
                counts.context_errors[cuda.label_of(fact.code)] += 1 + fact.repeats
            case facts.PromptCut():
                counts.prompts_cut += 1
            case facts.CudaInitFailed():
                counts.init_failures += 1
        if isinstance(fact, facts.LoadFact | facts.LoadBegan):
            self.load_line_at = at
        if isinstance(fact, _SUSPICIOUS):
            self.suspected_at = now
        return loads

    def _add_load(self, timed: TimedLoad, counts: Counts, now: float) -> None:
        counts.loads[timed.load.placement] += 1
        counts.load_seconds += max(timed.ended_at - timed.began_at, 0) if timed.load.model and timed.began_at else 0
        ended_at = self.load_ended_at | {timed.load.model: timed.ended_at}
        self.load_ended_at, self.changed_at = {key: ended_at.get(key, 0) for key in self.server.run.loads}, now
        began_at = self.load_began_at | {timed.load.model: timed.began_at}
        self.load_began_at = {key: began_at.get(key, 0) for key in self.server.run.loads}
        if timed.load.fell_back:
            self.fallback_at = self.suspected_at = now
