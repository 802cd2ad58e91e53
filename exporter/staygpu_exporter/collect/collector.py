"""Keeps asking the sources, through background jobs, and delivers each reading or failure on the loop's thread."""

from collections.abc import Callable, Sequence
from functools import partial

from staygpu_exporter.clock import Clock
from staygpu_exporter.collect.follower import Follower
from staygpu_exporter.collect.jobs import Jobs, Key
from staygpu_exporter.collect.routine import Routine
from staygpu_exporter.collect.run_sources import RunSources
from staygpu_exporter.gpus import Driver
from staygpu_exporter.model.container import Connect, Container, RunId
from staygpu_exporter.model.errors import NotFoundError, SourceError
from staygpu_exporter.model.readings import (
    Access,
    ActivityReading,
    ApiReading,
    Cursor,
    HostReading,
    Listing,
    LogStatus,
    Probe,
    ProbeReading,
    Reading,
)
from staygpu_exporter.model.value import replace
from staygpu_exporter.runtimes import Runtime
from staygpu_exporter.text import NANOSECONDS

_CALM_LISTING = 30.0
_YOUNG = 10


class Collector:
    def __init__(
        self, *, runtime: Runtime, driver: Driver, connect: Connect, jobs: Jobs, clock: Clock, interval: float
    ) -> None:
        self._runtime, self._driver, self._connect = runtime, driver, connect
        self._jobs, self._clock, self._interval = jobs, clock, interval
        self.deliver: Callable[[Reading], None] = lambda _: None
        self._listing = Routine(
            jobs=jobs, clock=clock, key=("list",), work=self._list, then=self._listing_done, least_pause=0.1
        )
        self._reading = Routine(
            jobs=jobs, clock=clock, key=("host",), work=self._read_host, then=self._host_was_read, least_pause=0.25
        )
        self._hearing = Routine(jobs=jobs, clock=clock, key=("events",), work=self._hear, then=self._hearing_ended)
        self._followers: dict[RunId, tuple[Follower, Routine[None]]] = {}
        self._sources: dict[RunId, RunSources] = {}
        self._watched: tuple[Container, ...] = ()
        self._close_watch = self._hears_changes = False

    def tick(self) -> float:
        """Starts the routine jobs that are due. Returns the seconds until the next one is."""
        logs = (routine for _, routine in self._followers.values())
        return min(self._listing.tick(), self._reading.tick(), self._hearing.tick(), *map(Routine.tick, logs))

    def watch_closely(self, closely: bool) -> None:
        if closely and not self._close_watch:
            self._listing.hurry()
        self._close_watch = closely

    def read_host_soon(self) -> None:
        self._reading.hurry()

    def follow(self, watched: Sequence[tuple[Container, Cursor]]) -> None:
        """From now on, follow these containers and no others."""
        before, self._followers = self._followers, {}
        asked, self._sources = self._sources, {}
        for container, counted in watched:
            run = container.run
            if run in before and before[run][0].container.engine is not container.engine:  # it has been recognised
                before.pop(run)[0].stop()
            self._sources[run] = asked.get(run) or RunSources(self._runtime, self._driver, self._connect, self._clock)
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

    def probe(self, container: Container, *, every_node: bool) -> None:
        run, at = container.run, self._clock.now()
        work = partial(self._sources[run].probe, container, every_node=every_node)
        self._ask(
            ("probe", run),
            lambda: ProbeReading(run, work()),
            lambda problem: ProbeReading(run, Probe(Access.CANNOT_TELL, problem, at)),
        )

    def poll(self, container: Container) -> None:
        run, at = container.run, self._clock.now()
        work = partial(self._sources[run].poll, container)
        self._ask(("poll", run), work, lambda problem: ApiReading(run, at, None, problem))

    def sample(self, container: Container) -> None:
        run, since = container.run, self._clock.now()
        work = partial(self._sources[run].sample, container)
        self._ask(("sample", run), work, lambda problem: ActivityReading(run, since, self._clock.now(), None, problem))

    def _ask(self, key: Key, question: Callable[[], Reading], failure: Callable[[str], Reading]) -> None:
        self._jobs.start(
            key,
            question,
            lambda answer: self.deliver(failure(str(answer)) if isinstance(answer, SourceError) else answer),
        )

    def _post(self, reading: Reading) -> None:
        self._jobs.post(partial(self.deliver, reading))

    def _new_follower(self, container: Container, counted: Cursor) -> tuple[Follower, Routine[None]]:
        since = container.log_since if container.engine.logs_loads else int(self._clock.wall() * NANOSECONDS)
        follower = Follower(self._runtime, container, since, counted, self._post)

        def ended(error: SourceError | None) -> float:
            if error and not isinstance(error, NotFoundError):
                self.deliver(LogStatus(container.run, str(error)))
            self._listing.hurry()  # a log ends when its container stops
            return follower.next_pause()

        return follower, Routine(
            jobs=self._jobs, clock=self._clock, key=("log", follower), work=follower.read, then=ended
        )

    def _list(self) -> Listing:
        at = self._clock.now()
        return replace(self._runtime.containers(), at=at)

    def _listing_done(self, listing: Listing | SourceError) -> float:
        if isinstance(listing, SourceError):
            self.deliver(Listing(at=self._clock.now(), problem=str(listing)))
            return 2
        self.deliver(listing)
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
        self.deliver(reading)

    def _hearing_ended(self, _error: SourceError | None) -> float:
        heard, self._hears_changes = self._hears_changes, False
        if heard:
            self._listing.hurry()
        return 1 if heard else 10

    def _read_host(self) -> HostReading:
        at, watched = self._clock.now(), self._watched
        return replace(self._driver.read(watched), at=at, containers=frozenset(container.id for container in watched))

    def _host_was_read(self, host: HostReading | SourceError) -> float:
        if isinstance(host, SourceError):
            host = HostReading(
                at=self._clock.now(), problem=str(host), containers=frozenset(each.id for each in self._watched)
            )
        self.deliver(host)
        return self._interval
