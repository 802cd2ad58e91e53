"""Keeps asking the sources, through background jobs, and delivers each reading or failure on the loop's thread."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from staygpu_exporter.collect.follower import Follower
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.collect.routine import Routine
from staygpu_exporter.collect.run_sources import RunSources, Sources, failed
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import NotFoundError, SourceError
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.readings import Cursor, HostReading, LastLines, Listing, LogStatus, Reading
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import NANOSECONDS

_CALM_LISTING = 30.0
_YOUNG = 10


class Collector:
    def __init__(self, sources: Sources, jobs: Jobs, interval: float, deliver: Callable[[Reading], None]) -> None:
        self._sources, self._runtime, self._deliver = sources, sources.runtime, deliver
        self._jobs, self._clock, self._interval = jobs, jobs.clock, interval
        self._listing = Routine(jobs, ("list",), self._list, self._listing_done, least_pause=0.1)
        self._reading = Routine(jobs, ("host",), self._read_host, self._host_was_read, least_pause=0.25)
        self._hearing = Routine(jobs, ("events",), self._hear, self._hearing_ended)
        self._followers: dict[RunId, tuple[Follower, Routine[None]]] = {}
        self._runs: dict[RunId, RunSources] = {}
        self._watched: tuple[Container, ...] = ()
        self._close_watch = self._hears_changes = self._has_listed = False

    def tick(self) -> float:
        """Starts the routine jobs that are due. Returns the seconds until the next one is."""
        logs = (routine for _, routine in self._followers.values())
        host = self._reading.tick() if self._has_listed else math.inf  # the containers show how to reach the cards
        return min(self._listing.tick(), host, self._hearing.tick(), *map(Routine.tick, logs))

    def watch_closely(self, closely: bool) -> None:
        if closely and not self._close_watch:
            self._listing.hurry()
        self._close_watch = closely

    def read_host_soon(self) -> None:
        self._reading.hurry()

    def follow(self, watched: Sequence[tuple[Container, Cursor]]) -> None:
        """From now on, follow these containers and no others."""
        before, self._followers = self._followers, {}
        asked, self._runs = self._runs, {}
        for container, counted in watched:
            run = container.run
            if run in before and before[run][0].container.engine is not container.engine:  # it has been recognised
                before.pop(run)[0].stop()
            self._runs[run] = asked.get(run) or RunSources(self._sources, self._clock)
            if run in before:
                self._followers[run] = before.pop(run)
                self._followers[run][0].container = container
            elif container.running:
                self._followers[run] = self._new_follower(container, counted)
        for follower, _ in before.values():
            follower.stop()
        if (containers := tuple(container for container, _ in watched)) != self._watched:
            self._watched = containers
            self._reading.hurry()

    def ask(self, container: Container, job: Job, **options: Any) -> None:
        """Starts a probe, a poll, a sample or a check."""
        sources, at = self._runs[container.run], self._clock.now()

        def deliver(answer: Reading | SourceError) -> None:
            self._deliver(failed(job, container.run, at, str(answer)) if isinstance(answer, SourceError) else answer)

        works: dict[Job, Callable[..., Reading]] = {
            Job.PROBE: sources.probe,
            Job.POLL: sources.poll,
            Job.SAMPLE: sources.sample,
            Job.CHECK: sources.check,
        }
        self._jobs.start((job.name.lower(), container.run), partial(works[job], container, **options), deliver)

    def read_last_lines(self, container: Container, exit_at: float) -> None:
        """A short run may have ended before its log could be followed."""

        def deliver(answer: LastLines | SourceError) -> None:
            self._deliver(LastLines(container.run, exit_at) if isinstance(answer, SourceError) else answer)

        work = partial(self._runs[container.run].last_lines, container, exit_at)
        self._jobs.start(("last lines", container.run), work, deliver)

    def _post(self, reading: Reading) -> None:
        self._jobs.post(partial(self._deliver, reading))

    def _new_follower(self, container: Container, counted: Cursor) -> tuple[Follower, Routine[None]]:
        since = container.log_since if container.engine.logs_loads else int(self._clock.wall() * NANOSECONDS)
        follower = Follower(self._runtime, container, since, counted, self._post)

        def ended(error: SourceError | None) -> float:
            if error and not isinstance(error, NotFoundError):
                self._deliver(LogStatus(container.run, str(error)))
            self._listing.hurry()  # a log ends when its container stops
            return follower.next_pause()

        return follower, Routine(self._jobs, ("log", follower), follower.read, ended)

    def _list(self) -> Listing:
        at = self._clock.now()
        return replace(self._runtime.containers(), at=at)

    def _listing_done(self, listing: Listing | SourceError) -> float:
        self._has_listed = True
        if isinstance(listing, SourceError):
            self._deliver(Listing(at=self._clock.now(), problem=str(listing)))
            return 2
        self._deliver(listing)
        # A stop shows as the end of a followed log. Only a start needs Docker's events or frequent polling.
        calm = self._hears_changes or (self._followers and all(container.running for container in listing.watched))
        # A server inside another program's image can be recognised only once it has started.
        if any(not each.engine.api and 0 <= self._clock.wall() - each.started_at < _YOUNG for each in listing.watched):
            calm = False
        return 0.5 if self._close_watch else _CALM_LISTING if calm else 2

    def _hear(self) -> None:
        for reading in self._runtime.changes():
            self._jobs.post(partial(self._heard, reading))

    def _heard(self, reading: Reading) -> None:
        self._hears_changes = True
        self._listing.hurry()
        self._deliver(reading)

    def _hearing_ended(self, _error: SourceError | None) -> float:
        heard, self._hears_changes = self._hears_changes, False
        if heard:
            self._listing.hurry()
        return 1 if heard else 10

    def _read_host(self) -> HostReading:
        at, watched = self._clock.now(), self._watched
        return replace(self._sources.driver.read(watched), at=at, containers=frozenset(each.id for each in watched))

    def _host_was_read(self, host: HostReading | SourceError) -> float:
        if isinstance(host, SourceError):
            ids = frozenset(each.id for each in self._watched)
            host = HostReading(at=self._clock.now(), problem=str(host), containers=ids)
        self._deliver(host)
        return self._interval
