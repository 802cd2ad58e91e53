"""The loop's body. It takes readings from the collector, owns all state, and publishes a Snapshot."""

from collections import Counter

from staygpu_exporter.assess.deaths import describe_removed
from staygpu_exporter.assess.incidents import Incidents
from staygpu_exporter.assess.view import Surroundings
from staygpu_exporter.checkpoint import Checkpoint, Counted
from staygpu_exporter.collect.collector import Collector
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.collect.run_sources import Sources
from staygpu_exporter.explain.notices import Notices
from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.job import Job, Wanted
from staygpu_exporter.model.readings import (
    HOST,
    ContainerUpdated,
    Cursor,
    HostReading,
    Listing,
    Reading,
    RunReading,
    WatchdogReading,
)
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.observe.observations import WatchSettings
from staygpu_exporter.observe.xids import Xids
from staygpu_exporter.watch import Watch

_BUSY_TICK, _TICK, _RESTING_TICK = 0.25, 1.0, 3.0  # the longest waits for a job, in seconds
_LONGEST_QUIET = 6.0  # just over the default --interval, so that an idle loop steps only when a reading comes


class Monitor:
    def __init__(
        self, sources: Sources, watching: WatchSettings, jobs: Jobs, incidents: Incidents, checkpoint: Checkpoint | None
    ) -> None:
        self._checkpoint, self._watching, self._clock = checkpoint, watching, jobs.clock
        self._collector = Collector(sources, jobs, watching.interval, self.apply)
        self._watches: dict[str, Watch] = {}
        self._by_run: dict[RunId, Watch] = {}
        self._notices, self._incidents = Notices(), incidents
        self._listing: Listing | None = None
        self._host: HostReading | None = None
        self._xids = Xids(checkpoint.xids if checkpoint else ())
        self._looked_at, self._can_rest = 0.0, False

    def ask(self, wanted: Wanted) -> float:
        """Starts the jobs that are due. Returns how long the loop may wait for their answers."""
        jobs = {job for _, job in wanted}
        self._collector.watch_closely(Job.LIST in jobs)
        if jobs & {Job.READ_HOST, Job.CHECK}:
            self._collector.read_host_soon()
        self._start_jobs(wanted, now := self._clock.now())
        self._can_rest = not wanted and all(watch.is_calm for watch in self._watches.values())
        if jobs & {Job.PROBE, Job.POLL, Job.LIST}:
            return min(self._collector.tick(), _BUSY_TICK)
        is_due_soon = any(watch.schedule.due(wanted, now + _RESTING_TICK) for watch in self._watches.values())
        return min(self._collector.tick(), _RESTING_TICK if self._can_rest and not is_due_soon else _TICK)

    @property
    def is_resting(self) -> bool:
        """All is well, so only a reading calls for another look."""
        return self._can_rest and self._clock.now() - self._looked_at < _LONGEST_QUIET

    def look(self) -> Snapshot:
        self._looked_at = self._clock.now()
        snapshot = self._look(self._looked_at)
        # Saved before anything is published: a kill in between loses a count, and never doubles one.
        if self._checkpoint:
            self._checkpoint.save({name: watch.counted for name, watch in self._watches.items()}, self._xids.standing)
        return snapshot

    def apply(self, reading: Reading) -> None:
        now = self._clock.now()
        match reading:
            case Listing():
                self._list(reading)
            case HostReading():
                self._read_host(reading)
            case ContainerUpdated() if watch := self._watches.get(reading.name):
                watch.schedule.upset_at, watch.observed.was_updated = now, True
            case RunReading() if watch := self._by_run.get(reading.run):
                changed_at, denied = watch.observed.changed_at, watch.observed.access.denied
                watch.apply(reading)
                if isinstance(reading, WatchdogReading):
                    self._xids.forgive(reading.resumed_at)
                if watch.observed.changed_at != changed_at:
                    self._collector.read_host_soon()
                if watch.observed.access.denied and not denied:  # one reload cuts off every container
                    for other in set(self._watches.values()) - {watch}:
                        other.schedule.upset_at = now

    def _read_host(self, host: HostReading) -> None:
        if host.hung and self._host:  # a fault does not end because its source goes silent
            host = replace(host, driver_fault=self._host.driver_fault, needs_a_reboot=self._host.needs_a_reboot)
        if self._listing and self._listing.own and self._listing.own.grant.cards:  # a runner may be on another card
            runners = {key: tuple(replace(r, vram=r.vram or None) for r in each) for key, each in host.runners.items()}
            host = replace(host, runners=runners)
        self._host = host
        self._xids.add(host, self._loaded_at(host) if self._xids.standing else {})
        for watch in self._watches.values():
            if watch.container.id in host.containers and host.at >= watch.observed.first_seen_at:
                watch.observed.add_host(host)

    def _loaded_at(self, host: HostReading) -> dict[str, float]:
        """By card. A container that holds several does not show which of them its newest model is on."""
        loaded_at: dict[str, float] = {}
        for watch in self._watches.values():
            cards = [card for holder, card in host.holders if holder == watch.container.id]
            if len(cards) == 1:
                loaded_at[cards[0]] = max(loaded_at.get(cards[0], 0), watch.newest_runner_on_the_gpu)
        return loaded_at

    def _list(self, listing: Listing) -> None:
        if listing.problem:
            self._listing = replace(listing, names=self._listing.names if self._listing else {})
            return
        doubts = (
            f"{each.name} is only observed: staygpu.watch='{each.doubtful_label}' is neither true nor false."
            for each in listing.watched
            if each.doubtful_label
        )
        deaths = map(describe_removed, listing.dead_and_removed)
        listing = replace(listing, warnings=(*listing.warnings, *doubts, *deaths))
        self._listing, before, self._watches = listing, self._watches, {}
        # A watch stays with its container through a rename, and with its name through a re-creation.
        ids = {container.run.container for container in listing.watched}
        by_id = {watch.container.run.container: watch for watch in before.values()}
        by_name = {name: watch for name, watch in before.items() if watch.container.run.container not in ids}
        for container in listing.watched:
            name = container.name
            known = by_id.get(container.run.container) or by_name.get(name)
            counted = (self._checkpoint and self._checkpoint.counted.get(name)) or Counted(("", ""))
            self._watches[name] = known or Watch(container, self._watching, counted, self._clock)
            self._watches[name].note_listing(container)
        self._by_run = {watch.container.run: watch for watch in self._watches.values()}
        cursors = [(each.container, Cursor(each.counted.stamp, each.counted.repeats)) for each in self._by_run.values()]
        self._collector.follow(cursors)

    def _start_jobs(self, wanted: Wanted, now: float) -> None:
        if not self._listing or self._listing.problem:
            return
        for watch in self._watches.values():
            for job in watch.schedule.take_due(wanted, now):
                self._collector.ask(watch.container, job, **watch.schedule.options_of(job, wanted))
            if unread := watch.exits.unread:
                self._collector.read_last_lines(watch.container, unread.at)

    def _look(self, now: float) -> Snapshot:
        listing, host = self._listing or Listing(), self._host or HostReading()
        holders: Counter[tuple[str, str]] = Counter()
        for (container_id, gpu), size in host.holders.items():
            name = HOST if container_id == HOST else listing.names.get(container_id, container_id[:12])
            holders[name, gpu] += size

        around = Surroundings(host=host, holders=holders, xids=self._xids.standing, clients=listing.clients)
        assessments, settling = [], set()
        for name, watch in self._watches.items():
            seen = None if listing.problem else watch.assess(around, now)
            if seen is None:
                settling.add(name)
                seen = Assessment(container=watch.container, state=State.UNKNOWN)
            assessments.append(replace(seen, listed_at=0 if listing.problem else listing.at))
        skew = self._clock.skew()
        changes = self._incidents.note(assessments, now, skew) if self._listing and not listing.problem else []
        for seen in assessments:
            run = seen.container.run
            new = frozenset(each.incident.cause for each in changes if each.is_new and each.incident.run == run)
            self._by_run[run].count_incidents(new, self._incidents.open_in(run), complete=seen.complete)
        snapshot = Snapshot(
            at=now,
            skew=skew,
            listing=self._listing,
            host=self._host,
            holders=holders,
            xids=self._xids.counts.copy(),
            host_faults=frozenset(filter(None, [host.driver_fault, Cause.DRIVER_FAULT if host.broken_card else None])),
            assessments=tuple(assessments),
            counts={name: watch.counts for name, watch in self._watches.items() if watch.ready},
        )
        return replace(snapshot, changes=(*self._notices.about(snapshot, settling), *changes))
