"""Everything known under one container name: its present run, and the counts that outlive a run."""

from collections import Counter

from staygpu_exporter.assess.assessment import assess, assess_stopped
from staygpu_exporter.assess.placement import place_models
from staygpu_exporter.assess.stays import Stays
from staygpu_exporter.assess.view import Surroundings, View
from staygpu_exporter.checkpoint import Counted
from staygpu_exporter.clock import Clock
from staygpu_exporter.collect.schedule import Schedule
from staygpu_exporter.explain.findings import explained
from staygpu_exporter.model import readings
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.counts import Counts
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.model.value import asdict, replace
from staygpu_exporter.model.vocabulary import ON_GPU, State
from staygpu_exporter.observe.exits import Exits
from staygpu_exporter.observe.log import TimedLoad
from staygpu_exporter.observe.observations import Observations, WatchSettings


class Watch:
    def __init__(self, container: Container, settings: WatchSettings, counted: Counted, clock: Clock) -> None:
        self._settings, self._clock, self.counted = settings, clock, counted
        self.counts = Counts(faults=Counter(counted.faults), requests_on_cpu=counted.requests_on_cpu)
        self.counts.exits, self.exits = counted.exit_count, Exits(counted.exits, clock.skew())
        self.ready = False  # series appear only once the backlog is read, or it would show as an increase
        self._begin_run(container)

    def _begin_run(self, container: Container) -> None:
        if self.counted.run != (run := (container.run.container, container.run.started)):
            if self.counted.run[0] != run[0]:
                self.exits = Exits((), self._clock.skew())
            self.counted = Counted(run)
        was_denied = Cause.GPU_ACCESS_LOST in self.counted.causes and not self.counted.loss_is_unproven
        self.observed = Observations(container, self._settings, self._clock.now(), self._clock.skew(), was_denied)
        self.schedule, self._stays = Schedule(self.observed), Stays()
        self._last = Assessment(container=container, state=State.UNKNOWN)

    @property
    def container(self) -> Container:
        return self.observed.container

    def note_listing(self, container: Container) -> None:
        if container.run == self.container.run and container.engine is self.container.engine:
            self.observed.add_listing(container, self._clock.now(), self._clock.skew())
        else:
            self._begin_run(container)

    def apply(self, reading: readings.RunReading) -> None:
        observed, now, skew = self.observed, self._clock.now(), self._clock.skew()
        match reading:
            case readings.LogReading(cursor=None):  # an earlier sidecar counted these lines
                ended = observed.add_entries(reading.entries, Counts(), now, skew)
                self._stays.add_logged(each for each in ended if isinstance(each, TimedLoad))
            case readings.LogReading(cursor=readings.Cursor() as cursor):
                counts = self.counts.copy()
                self._stays.add_logged(ended := observed.add_entries(reading.entries, counts, now, skew))
                if ended or counts != self.counts:
                    self.counts, self.counted = counts, replace(self.counted, **asdict(cursor))
            case readings.LogStatus():
                observed.log.add_status(reading, now)
            case readings.ProbeReading():
                self.schedule.running.discard(Job.PROBE)
                observed.access.add(reading.probe)
            case readings.ApiReading():
                self.schedule.running.discard(Job.POLL)
                self.schedule.polled_at = reading.at
                observed.add_api(reading, skew)
                if tally := next((model.tally for model in reading.models or () if model.tally), None):
                    self.counts = self.counts.copy()
                    observed.traffic.add_tally(tally, self.counts, reading.at)
            case readings.ActivityReading():
                self.schedule.running.discard(Job.SAMPLE)
                observed.add_sample(reading)
                if reading.models:
                    self.apply(reading.models)
            case readings.WatchdogReading():
                observed.watchdog = reading
                if reading.is_restarting:
                    self.exits.note_own_restart(now)
            case readings.CheckReading():
                self.schedule.running.discard(Job.CHECK)
                observed.work.add_check(reading)
            case readings.LastLines():
                self.exits.last_lines = reading

    @property
    def newest_runner_on_the_gpu(self) -> float:
        """Its start, or 0."""
        return max((each.loaded_at for each in self._last.models if each.vram and each.placement in ON_GPU), default=0)

    @property
    def is_calm(self) -> bool:
        return self._last.state is State.OK and not self.counted.causes

    def assess(self, around: Surroundings, now: float) -> Assessment | None:
        """None while a run's backlog and first answers are still to come."""
        observed, container = self.observed, self.container
        if new_exits := self.exits.add(container, now, self._clock.skew()):
            self.counts = replace(self.counts, exits=self.counts.exits + new_exits)
        first_probe_due = container.wants_gpu and self._settings.probe_interval and observed.access.probe is None
        first_poll_due = container.engine.api and not self.schedule.polled_at
        first_host_due = self.counted.causes and not observed.runners.at  # or an open incident would read as over
        if container.running and (first_probe_due or first_poll_due or first_host_due or not observed.log.backlog_read):
            return None
        self.ready = True
        models, on_gpu = place_models(observed, now) if container.running else (), self._stays.last_on_gpu
        view = View(**asdict(around), observed=observed, models=models, last_on_gpu=on_gpu, exits=self.exits, now=now)
        if not container.running:
            self._last = explained(assess_stopped(view), observed, around.holders)
            return self._last
        self._stays.add_placed(models, observed, now)
        seen = assess(view)
        slow_requests = tuple(self._stays.take_slow_requests(observed, now))
        for _, count in slow_requests:
            self.counts = replace(self.counts, requests_on_cpu=self.counts.requests_on_cpu + count)
        activity = replace(seen.activity, is_stale=seen.activity.measured_at == self._last.activity.measured_at)
        self._last = explained(replace(seen, activity=activity, slow_requests=slow_requests), observed, around.holders)
        return self._last

    def count_incidents(self, new: frozenset[Cause], still_open: frozenset[Cause], *, complete: bool) -> None:
        """One that an earlier sidecar counted is not counted again."""
        if uncounted := new - self.counted.causes:
            self.counts = replace(self.counts, faults=self.counts.faults + Counter(uncounted))
        causes = still_open if complete else still_open | self.counted.causes
        is_unproven = Cause.GPU_ACCESS_LOST in causes and not self.observed.access.was_ever_denied
        counted = replace(self.counted, faults=self.counts.faults, requests_on_cpu=self.counts.requests_on_cpu)
        counted = replace(counted, exits=tuple(self.exits.seen_at), exit_count=self.counts.exits)
        self.counted = replace(counted, causes=causes, loss_is_unproven=is_unproven)
