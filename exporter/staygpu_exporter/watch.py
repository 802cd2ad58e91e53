"""Everything known under one container name: its present run, and the counts that outlive a run."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from staygpu_exporter.assess.assessment import assess
from staygpu_exporter.clock import has_passed
from staygpu_exporter.collect import schedule
from staygpu_exporter.model.checks import Checks
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.counts import Counts
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import (
    ActivityReading,
    ApiReading,
    Cursor,
    HostReading,
    LogReading,
    LogStatus,
    ProbeReading,
    RunReading,
)
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.observe.observations import Observations
from staygpu_exporter.observe.room import cards_of


class Job(Enum):
    PROBE = auto()
    POLL = auto()
    SAMPLE = auto()  # ends with a poll


@dataclass(frozen=True)
class Counted:
    """The log position and the incidents that are already in the counters, so that a new sidecar skips them."""

    run: RunId
    cursor: Cursor
    causes: frozenset[Cause]
    # These two counters outlive the sidecar, since it can restart between a short fallback and the next scrape.
    faults: Mapping[Cause, int] = field(default_factory=dict)
    requests_on_cpu: int = 0


@dataclass(frozen=True)
class WatchSettings:
    probe_interval: float = 15.0
    trust_log: bool = False


class Watch:
    def __init__(self, container: Container, watching: WatchSettings, counted: Counted | None, now: float) -> None:
        self._watching = watching
        self.counts = (
            Counts(faults=Counter(counted.faults), requests_on_cpu=counted.requests_on_cpu) if counted else Counts()
        )
        self.ready = False  # series appear only once the backlog is read, or it would show as an increase
        self._begin_run(container, counted, now)

    def _begin_run(self, container: Container, counted: Counted | None, now: float) -> None:
        self.observed = Observations(container, now, trust_log=self._watching.trust_log)
        same_run = counted is not None and counted.run == container.run
        self.counted = counted if counted and same_run else Counted(container.run, Cursor(), frozenset())
        self.observed.was_denied = Cause.GPU_ACCESS_LOST in self.counted.causes
        self._running: set[Job] = set()
        self._is_well = False
        self._probed_at: float | None = None
        self._polled_at: float | None = None
        self._updated_at = self._runners_changed_at = 0.0
        self._runners: Mapping[int, bool] | None = None  # by pid: whether it is known to hold no VRAM

    @property
    def container(self) -> Container:
        return self.observed.container

    def note_listing(self, container: Container, now: float) -> None:
        if container.run == self.container.run and container.engine is self.container.engine:
            self.observed.container = container
        else:
            self._begin_run(container, self.counted, now)

    def note_updated(self, now: float) -> None:
        self._updated_at = now

    def note_host(self, host: HostReading, now: float) -> None:
        runners = {runner.pid: runner.vram == 0 for runner in host.runners.get(self.container.id, ())}
        if self._runners is not None:
            if runners.keys() != self._runners.keys():
                self._runners_changed_at = now
            if any(is_bare and not self._runners.get(pid) for pid, is_bare in runners.items()):
                self._updated_at = self.observed.bare_runner_at = now  # a reason to probe, should the log be late
        self._runners = runners
        self.observed.free.add(host.at, sum(gpu.memory_free or 0 for gpu in cards_of(self.container, host)))

    def apply(self, reading: RunReading, now: float) -> None:
        observed = self.observed
        match reading:
            case LogReading(cursor=None):
                observed.add_counted_entries(reading.entries, now)
            case LogReading(cursor=Cursor() as cursor):
                counts = self.counts.copy()
                observed.add_entries(reading.entries, counts, now)
                if counts != self.counts:
                    self.counts, self.counted = counts, replace(self.counted, cursor=cursor)
            case LogStatus():
                observed.backlog_read, observed.log_problem = True, reading.problem
            case ProbeReading():
                self._running.discard(Job.PROBE)
                observed.add_probe(reading)
            case ApiReading():
                self._running.discard(Job.POLL)
                self._polled_at = reading.at
                observed.add_api(reading)
            case ActivityReading():
                self._running.discard(Job.SAMPLE)
                observed.add_sample(reading)
                if reading.models:
                    self.apply(reading.models, now)

    def take_jobs(self, wanted: Checks, now: float) -> frozenset[Job]:
        """The jobs that are due. They count as running until their readings arrive."""
        self.observed.trial_found_a_card = self.container.run in wanted.found_a_card
        due = self._due_jobs(wanted, now)
        self._running |= due
        if Job.PROBE in due:
            self._probed_at = now
        return due

    def can_rest_until(self, moment: float, wanted: Checks) -> bool:
        return self._is_well and not self._due_jobs(wanted, moment)

    def _due_jobs(self, wanted: Checks, now: float) -> frozenset[Job]:
        observed, name, due = self.observed, self.container.name, set()
        if not self.container.running:
            return frozenset()
        interval = self._watching.probe_interval * (schedule.GUARDED_SLOWDOWN if name in wanted.guarded else 1)
        probe_now = name in wanted.probes and has_passed(0.25, self._probed_at, now)
        if probe_now or schedule.probe_is_due(observed, self._probed_at, self._updated_at, interval, now):
            due.add(Job.PROBE)
        if not self._running & {Job.POLL, Job.SAMPLE}:
            poll_now = name in wanted.polls and has_passed(1, self._polled_at, now)
            if poll_now or schedule.api_is_due(observed, self._polled_at, self._runners_changed_at, now):
                due.add(Job.POLL)
            elif name in wanted.samples:
                due.add(Job.SAMPLE)
        return frozenset(due - self._running)

    def assess(self, host: HostReading, holders: Mapping[str, int], now: float) -> Assessment | None:
        """None while a run's backlog and first answers are still to come."""
        observed = self.observed
        first_probe_due = self.container.wants_gpu and self._watching.probe_interval and observed.probe is None
        first_poll_due = Job.POLL in self._running and self._polled_at is None and not self.ready
        first_host_due = self.counted.causes and not host.at  # until then, an open incident would read as over
        first_answers_due = first_probe_due or first_poll_due or first_host_due
        if self.container.running and (first_answers_due or not observed.backlog_read):
            return None
        self.ready = True
        return assess(observed, host, holders, now)

    def count_incident(self, cause: Cause) -> None:
        """One that an earlier sidecar counted is not counted again."""
        if cause not in self.counted.causes:
            self.counts = self.counts.copy()
            self.counts.faults[cause] += 1

    def note_assessment(self, seen: Assessment, now: float) -> None:
        observed, before = self.observed, self.counted.causes
        causes = seen.causes if seen.complete else seen.causes | before
        self.counted = Counted(
            self.counted.run, self.counted.cursor, causes, self.counts.faults, self.counts.requests_on_cpu
        )
        self._is_well = seen.state is State.OK and not causes
        observed.last_assessed_sample = observed.sampled
        if before and not causes:
            observed.requests_on_cpu = 0
        is_current = observed.served is not None and observed.served_at >= observed.models_changed_at
        if seen.complete and is_current and not observed.awaits_its_listing(now):
            observed.on_the_cpu = {model.key for model in seen.models if model.missed_the_gpu}
