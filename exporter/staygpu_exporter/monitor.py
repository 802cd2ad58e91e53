"""The loop's body. It takes readings from the collector, owns all state, and publishes a Snapshot."""

from collections import Counter
from dataclasses import replace

from staygpu_exporter.assess.incidents import Incidents
from staygpu_exporter.checkpoint import Checkpoint
from staygpu_exporter.clock import Clock
from staygpu_exporter.collect.collector import Collector
from staygpu_exporter.collect.schedule import needs_every_node
from staygpu_exporter.explain.notices import Notices
from staygpu_exporter.model.checks import Checks
from staygpu_exporter.model.readings import HOST, ContainerUpdated, HostReading, Listing, Reading, RunReading
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.watch import Job, Watch, WatchSettings

_MOST_XIDS = 256
_BUSY_TICK, _TICK, _RESTING_TICK = 0.25, 1.0, 3.0  # seconds between steps, which are most of the idle CPU time


class Monitor:
    def __init__(
        self,
        collector: Collector,
        checkpoint: Checkpoint | None,
        watching: WatchSettings,
        incidents: Incidents,
        clock: Clock,
    ) -> None:
        self._collector, self._checkpoint, self._watching, self._clock = collector, checkpoint, watching, clock
        collector.deliver = self._apply
        self._watches: dict[str, Watch] = {}
        self._notices, self._incidents = Notices(), incidents
        self._listing: Listing | None = None
        self._host: HostReading | None = None
        self._xids: Counter[tuple[str, int]] = Counter()

    def ask(self, wanted: Checks) -> float:
        """Starts the jobs that are due. Returns how long the loop may wait for their answers."""
        self._collector.watch_closely(wanted.close_watch)
        self._start_jobs(wanted, now := self._clock.now())
        if wanted.probes or wanted.polls or wanted.close_watch:
            return min(self._collector.tick(), _BUSY_TICK)
        can_rest = all(watch.can_rest_until(now + _RESTING_TICK, wanted) for watch in self._watches.values())
        return min(self._collector.tick(), _RESTING_TICK if can_rest else _TICK)

    def look(self) -> Snapshot:
        snapshot = self._look(self._clock.now())
        # Saved before anything is published: a kill in between loses a count, and never doubles one.
        if self._checkpoint:
            self._checkpoint.save({name: watch.counted for name, watch in self._watches.items()})
        return snapshot

    def _apply(self, reading: Reading) -> None:
        now = self._clock.now()
        match reading:
            case Listing():
                self._list(reading, now)
            case HostReading():
                self._host = reading
                self._xids += Counter(xid for xid in reading.xids if xid in self._xids or len(self._xids) < _MOST_XIDS)
                for each in self._watches.values():
                    each.note_host(reading, now)
            case ContainerUpdated() if reading.name in self._watches:
                self._watches[reading.name].note_updated(now)
                self._watches[reading.name].observed.was_updated = True
            case RunReading() if watch := next(
                (each for each in self._watches.values() if each.container.run == reading.run), None
            ):
                changed_at, denied = watch.observed.models_changed_at, watch.observed.denied
                watch.apply(reading, now)
                if watch.observed.models_changed_at != changed_at:
                    self._collector.read_host_soon()
                if watch.observed.denied and not denied:  # one reload cuts off every container
                    for other in set(self._watches.values()) - {watch}:
                        other.note_updated(now)

    def _list(self, listing: Listing, now: float) -> None:
        if listing.problem:
            self._listing = replace(listing, names=self._listing.names if self._listing else {})
            return
        doubts = (
            f"{each.name} is only observed: staygpu.watch='{each.doubtful_label}' is neither true nor false."
            for each in listing.watched
            if each.doubtful_label
        )
        listing = replace(listing, warnings=(*listing.warnings, *doubts))
        self._listing, before, self._watches = listing, self._watches, {}
        # A watch stays with its container through a rename, and with its name through a re-creation.
        ids = {container.run.container for container in listing.watched}
        by_id = {watch.container.run.container: watch for watch in before.values()}
        by_name = {name: watch for name, watch in before.items() if watch.container.run.container not in ids}
        for container in listing.watched:
            name = container.name
            known = by_id.get(container.run.container) or by_name.get(name)
            self._watches[name] = known or Watch(
                container, self._watching, self._checkpoint.get(name) if self._checkpoint else None, now
            )
            self._watches[name].note_listing(container, now)
        self._collector.follow([(watch.container, watch.counted.cursor) for watch in self._watches.values()])

    def _start_jobs(self, wanted: Checks, now: float) -> None:
        if not self._listing or self._listing.problem:
            return
        for name, watch in self._watches.items():
            jobs = watch.take_jobs(wanted, now)
            if Job.PROBE in jobs:
                every_node = name in wanted.probes or needs_every_node(watch.observed)
                self._collector.probe(watch.container, watch.observed.suspicions, every_node=every_node)
            if Job.POLL in jobs:
                self._collector.poll(watch.container)
            if Job.SAMPLE in jobs:
                self._collector.sample(watch.container)

    def _look(self, now: float) -> Snapshot:
        listing, host = self._listing or Listing(), self._host or HostReading()
        holders: Counter[tuple[str, str]] = Counter()
        totals: Counter[str] = Counter()
        for (container_id, gpu), size in host.holders.items():
            name = HOST if container_id == HOST else listing.names.get(container_id, container_id[:12])
            holders[name, gpu] += size
            totals[name] += size

        assessments, settling = [], set()
        for name, watch in self._watches.items():
            seen = None if listing.problem else watch.assess(host, totals, now)
            if seen is None:
                settling.add(name)
                seen = Assessment(container=watch.container, state=State.UNKNOWN)
            assessments.append(replace(seen, listed_at=0 if listing.problem else listing.at))
        changes = self._incidents.note(assessments, totals, now) if self._listing and not listing.problem else []
        for change in (change for change in changes if change.is_new):
            self._watches[change.incident.container].count_incident(change.incident.cause)
        for seen in assessments:
            self._watches[seen.container.name].note_assessment(seen, now)
        snapshot = Snapshot(
            at=now,
            listing=self._listing,
            host=self._host,
            holders=holders,
            xids=self._xids.copy(),
            assessments=tuple(assessments),
            counts={name: watch.counts for name, watch in self._watches.items() if watch.ready},
        )
        return replace(snapshot, changes=(*self._notices.about(snapshot, settling), *changes))
