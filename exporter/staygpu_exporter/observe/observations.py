"""What the sources have shown of one run of one container. Each part is written by one kind of reading alone."""

from collections import Counter
from collections.abc import Mapping

from staygpu_exporter.interpret.reloads import Sighting, Stay
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.counts import Counts
from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import Fault
from staygpu_exporter.model.hint import ReloadReason
from staygpu_exporter.model.readings import ActivityReading, ApiReading, HostReading, Runner, WatchdogReading
from staygpu_exporter.model.value import Value, replace
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.observe.access import AccessHistory
from staygpu_exporter.observe.log import LogHistory, TimedLoad
from staygpu_exporter.observe.room import Room
from staygpu_exporter.observe.runners import Runners
from staygpu_exporter.observe.served import Listed, ServedModels
from staygpu_exporter.observe.throttling import Throttling
from staygpu_exporter.observe.traffic import Answers, Traffic
from staygpu_exporter.observe.work import Work
from staygpu_exporter.text import stamp_seconds

SILENT_LOAD = 3  # seconds without a line, after which the API can show that a load has ended
GRACE = 30  # a reading is recent for two of its intervals and this much more, so that one slow answer changes nothing
_LISTED_WITHIN = 10
_LOGGED_WITHIN = 20
_LEFT_WITHIN, _LEFT_WITHIN_BY_API = 10, 70  # after an unload, Ollama waits some seconds for the VRAM
_LONGEST_GAP = 2  # between two samples of one quiet stretch

Ended = TimedLoad | Answers


class WatchSettings(Value):
    interval: float = 5.0
    probe_interval: float = 15.0
    trust_log: bool = False
    stuck_after: float = 300.0


class Observations:
    def __init__(self, container: Container, settings: WatchSettings, now: float, skew: float, denied: bool) -> None:
        """`denied` is known from an earlier sidecar."""
        self.container, self.settings = container, settings
        self.first_seen_at, self.started_at = now, min(container.started_at - skew, now)
        self.log, self.traffic = LogHistory(container), Traffic(has_access_lines=container.engine.logs_requests)
        self.access, self.served = AccessHistory(now, self.started_at, was_denied=denied), ServedModels()
        self.runners, self.room, self.work = Runners(), Room(), Work()
        self.throttling = Throttling()
        self.watchdog = WatchdogReading(container.run)
        self.sampled: ActivityReading | None = None
        self.quiet_since: float | None = None  # by an unbroken row of samples
        self.was_updated = False
        self.oom_killed_at, self.model_at_the_kill = 0.0, ""
        self.add_listing(container, now, skew, is_first=True)

    def add_listing(self, container: Container, now: float, skew: float, *, is_first: bool = False) -> None:
        if container.oom_killed_at and (is_first or container.oom_killed_at != self.container.oom_killed_at):
            self.oom_killed_at, self.model_at_the_kill = min(container.oom_killed_at - skew, now), self._latest_model()
        if container.running != self.container.running:
            self.work = Work()
        self.container = container

    def _latest_model(self) -> str:
        """The one that is loading, or else the last that did."""
        load = self.log.server.loading or self.log.server.run.latest_load
        if load is None:
            return ""
        return self.model_names.get(load.model or "") or load.title or load.model or ""

    def add_entries(self, entries: tuple[LogEntry, ...], counts: Counts, now: float, skew: float) -> list[Ended]:
        def time_of(line: str) -> float:
            return min(stamp - skew, now) if (stamp := stamp_seconds(line)) else now

        ended: list[Ended] = []
        for entry in entries:
            for load in self.log.add(entry, counts, at := time_of(entry.prefix), now):
                ended.append(load)
                counts.reloads += Counter(filter(None, [self._why_reloaded(load)]))
            if answers := self.traffic.add(entry.fact, counts, at, time_of):
                ended.append(answers)
                self.log.reloads.requests += answers.generations + answers.others
        return ended

    def _why_reloaded(self, timed: TimedLoad) -> ReloadReason | None:
        if not self.container.engine.reloads_by_itself:
            return None
        reloads, key, served, sighting = self.log.reloads, timed.load.model, self.served, None
        reloads.cards_size = self.room.capacity or self.log.server.run.cards_size
        reloads.own_action_at = max(reloads.own_action_at, self.watchdog.killed_at)
        if (before := reloads.stays.get(key)) and 0 < served.up_since < before.ended_at:
            source, within = (served, _LEFT_WITHIN_BY_API) if self.runners.all is None else (self.runners, _LEFT_WITHIN)
            left_after = source.gone_after.get(key, 0)
            sighting = Sighting(*served.expiry_before(key, timed.began_at), left_after, within + self.settings.interval)
        return reloads.add_load(Stay(*timed), sighting)

    @property
    def starts_its_server(self) -> bool:
        """Otherwise someone may have started that by exec."""
        return self.container.names_its_server or self.log.shows_the_server

    @property
    def model_names(self) -> Mapping[str, str]:
        return self.log.server.names | self.served.names

    def add_host(self, host: HostReading) -> None:
        self.runners.add(host.runners.get(self.container.id), host.at)
        self.room.add(self.container, host.gpus, self.log.server.run.cards_size, host.at)
        self.throttling.add([gpu for gpu in host.gpus if host.holders.get((self.container.id, gpu.uuid))], host.at)
        vitals = host.vitals.get(self.container.id) if self.container.running else None
        is_unbroken = host.at - self.work.at < 2 * self.settings.interval + GRACE
        self.work.add(vitals, self.room.cards, host.at, is_unbroken=is_unbroken)

    def add_api(self, read: ApiReading, skew: float) -> None:
        if read.models is None:
            self.served.add_failure(read, is_loading=self.is_loading(read.at))
        else:
            read = replace(read, models=tuple(map(self._keyed, read.models)))
            self.served.add(read, self.log, self._load_began, skew)
            self.work.note_an_answer()

    def _keyed(self, served: Served) -> Served:
        """Only its load or its runner shows that a model is sharded."""
        log, key = self.log.server, served.key_if_sharded
        runners = (each.arguments.model for each in self.runners.all or ())
        is_sharded = key and key in (*log.run.loads, log.loading and log.loading.model, *runners)
        return replace(served, key=key) if is_sharded else served

    def add_sample(self, sampled: ActivityReading) -> None:
        unbroken = self.sampled is not None and sampled.since - self.sampled.at < _LONGEST_GAP
        since = self.quiet_since if unbroken and self.quiet_since else sampled.since
        self.sampled, self.quiet_since = sampled, None if sampled.busy or sampled.problem else since

    def _load_began(self, key: str | None) -> float:
        loading = self.log.server.loading
        logged = self.log.load_line_at + SILENT_LOAD if loading and loading.model in (key, None) else 0
        return max([logged, *(each.started_at for each in self.runners.all or () if each.arguments.model == key)])

    @property
    def changed_at(self) -> float:
        """When any source last showed that a model came or went."""
        return max(self.log.changed_at, self.served.changed_at, self.runners.changed_at)

    @property
    def expects_gpu(self) -> bool:
        """Of any vendor. A privileged container can find a card that nobody asked for by name."""
        container, log = self.container, self.log.server
        is_set_to_the_cpu = container.cpu_only and not log.prefers_vulkan
        return container.wants_gpu or (not is_set_to_the_cpu and (container.other_gpu or log.run.had_gpu))

    @property
    def logged_loss(self) -> Fault | None:
        return self.log.server.run.loss if self._stands(self.log.loss_at) else None

    @property
    def logged_fallback(self) -> bool:
        return self.log.server.run.fell_back and self._stands(self.log.fallback_at)

    def _stands(self, read_at: float) -> bool:
        """A later probe refutes a line, as does the guard. With --trust-log, only a probe that ends a proven loss."""
        if self.settings.trust_log:
            return read_at > self.access.restored_at
        return read_at > self.access.opened_at and not self.watchdog.guarded

    def log_problem(self, now: float) -> str | None:
        """Each poll adds an access line, so a log that shows none after a poll has stalled."""
        polled_at, log = self.served.unlogged_at, self.log
        is_stalled = log.has_access_lines and log.read_at < polled_at < now - _LOGGED_WITHIN
        return log.problem or ("no new line arrives, although the server answers" if is_stalled else None)

    def current_runners(self, now: float) -> tuple[Runner, ...] | None:
        return self.runners.all if now - self.runners.at < 2 * self.settings.interval + GRACE else None

    def is_loading(self, now: float) -> bool:
        """A big model logs nothing for minutes. Rotation can take a load's last lines, and the API then ends it."""
        loading, line_at = self.log.server.loading, self.log.load_line_at
        if loading is None or now - line_at >= (600 if loading.arguments else 5):
            return False
        settled = [each.settled_at for each in self.served.models.values() if loading.model in (each.served.key, None)]
        return min(settled, default=0) <= line_at + SILENT_LOAD

    def may_be_loading(self, model: Listed) -> bool:
        key = model.served.key
        return not model.settled_at and self.log.load_ended_at.get(key, 0) <= self._load_began(key)

    def awaits_its_listing(self, now: float) -> bool:
        """From Ollama 0.30 the API lists a model only some time after the log has called its load finished."""
        latest = self.log.server.run.latest_load
        if latest is None or latest.placement is Placement.FAILED or now - self.log.load_line_at >= _LISTED_WITHIN:
            return False
        return latest.model not in {each.served.key for each in self.served.models.values()}
