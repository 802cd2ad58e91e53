"""What the sources have shown of one run of one container."""

import math
from collections import deque

from staygpu_exporter.clock import has_passed
from staygpu_exporter.engines import cuda
from staygpu_exporter.engines.gin import STREAM_SKEW, read_requests
from staygpu_exporter.interpret.load import Load
from staygpu_exporter.interpret.server_log import Revision, ServerLog
from staygpu_exporter.model import facts
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.counts import Counts
from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.installation import Installation
from staygpu_exporter.model.readings import Access, ActivityReading, ApiReading, Probe, ProbeReading
from staygpu_exporter.model.vocabulary import ON_GPU, Placement
from staygpu_exporter.observe.first_discovery import FirstDiscovery
from staygpu_exporter.observe.room import FreeHistory
from staygpu_exporter.text import stamp_seconds

_API_FAILURES_THAT_COUNT = 3  # one slow or failed poll means nothing
SILENT_LOAD = 3  # seconds without a line, after which the API is asked whether a load has ended
_LISTED_WITHIN = 10
_MOST_EARLY_ANSWERS = 1000
_LONGEST_GAP = 2  # between two samples of one quiet stretch
_SUSPICIOUS = (facts.ContextError, facts.CudaInitFailed, facts.RefreshFailed)


class Observations:
    def __init__(self, container: Container, now: float, *, trust_log: bool) -> None:
        self.container, self.trust_log = container, trust_log
        self.first_seen_at = now

        self.log = ServerLog(
            container.engine, Installation(install="container", vendor="nvidia" if container.wants_gpu else None)
        )
        # Another program's log is followed from now on only, so its earlier use of the GPU is taken as given.
        self.backlog_read = not container.engine.logs_loads
        self.log.run.had_cuda = container.wants_gpu and not container.engine.logs_loads
        self.log_problem: str | None = None
        self.first_discovery = FirstDiscovery(container.started_at)
        self.trial_found_a_card = False
        self.free = FreeHistory()
        self.on_the_cpu: set[str | None] = set()  # the keys of loaded models that were meant for the GPU
        self.requests_on_cpu = 0  # since all was last well; unlike the counter, it is rebuilt from old lines
        # When requests ended, and how many, that are not yet counted because they may belong to the open load.
        self._early_answers: deque[tuple[float, int]] = deque(maxlen=_MOST_EARLY_ANSWERS)
        self.tokens_a_second: float | None = None  # of the latest request
        self.fault_seen_at: dict[str | None, float] = {}  # by model: when it was logged, or the model last listed
        self.loading_seen_at = self._load_ended_at = 0.0
        self.models_changed_at = 0.0
        self.last_request_at = 0.0
        self.pull_began_at: float | None = None

        # Lines that are a reason to probe are numbered, and each probe notes the number at its start. That orders
        # lines and probes, even if the clock is set.
        self.suspicions = 0
        self.suspicions_probed = 0
        self._suspicions_cleared = -1  # by the last probe that opened the GPU
        self._loss_number = self._fallback_number = 0
        self.probe: Probe | None = None
        self.denied = False  # by the last probe that could tell
        self.first_denied_at: float | None = None
        self.bare_runner_at: float | None = None  # when a runner was first seen to hold no VRAM
        self.was_updated = False
        self.was_denied = False  # and no probe has opened the GPU since; it may be known from an earlier sidecar
        self.restored_at: float | None = None  # when a probe first opened the GPU again, with no restart
        self._suspicions_at_restoration = -1

        self.served: tuple[Served, ...] | None = None
        self.served_at = 0.0
        self.first_listed_at: dict[str, float] = {}  # by the name of each loaded model
        self.loaded_while_denied: set[str] = set()
        self.unloaded_at: float | None = None  # a model has left, and none has come since
        self.api_up_since: float | None = None
        self.api_failures = 0
        self.api_problem: str | None = None
        self.sampled: ActivityReading | None = None
        self.last_assessed_sample: ActivityReading | None = None
        self.quiet_since: float | None = None  # by an unbroken row of samples

    @property
    def logged_loss(self) -> Fault | None:
        """The loss that the log shows, unless a later probe has opened the GPU."""
        return self.log.run.loss if self._loss_number > self._suspicions_refuted else None

    @property
    def _suspicions_refuted(self) -> int:
        """With --trust-log a probe refutes the log only if an earlier probe had confirmed it."""
        return self._suspicions_at_restoration if self.trust_log else self._suspicions_cleared

    @property
    def logged_fallback(self) -> bool:
        return self.log.run.fell_back and self._fallback_number > self._suspicions_refuted

    @property
    def expects_gpu(self) -> bool:
        """Of any vendor. A privileged container can find a card that nobody asked for by name."""
        container = self.container
        return container.wants_gpu or (not container.cpu_only and (container.other_gpu or self.log.run.had_gpu))

    def add_entries(self, entries: tuple[LogEntry, ...], counts: Counts, now: float) -> None:
        for entry in entries:
            fact, at = entry.fact, min(stamp_seconds(entry.prefix) or now, now)
            self._note(fact, counts, at, now)
            self.first_discovery.read(entry)
            for told in self.log.read(entry):
                if isinstance(told, Load):
                    counts.loads[told.placement] += 1
                    self._load_ended_at = now
                    self._note_load(told, counts, at)
                    self.models_changed_at, self.last_request_at = now, max(self.last_request_at, at)
                    if told.fell_back:
                        self._fallback_number = self.suspicions = self.suspicions + 1
                elif isinstance(told, Revision):
                    pass  # only a report of the whole log has to take anything back
                elif told.cause is Cause.GPU_ACCESS_LOST:
                    self._loss_number = self.suspicions = self.suspicions + 1
                else:
                    self.fault_seen_at |= {key: at for key, found in self.log.run.faults.items() if found is told}
        self.fault_seen_at = {key: self.fault_seen_at.get(key, now) for key in self.log.run.faults}

    def add_counted_entries(self, entries: tuple[LogEntry, ...], now: float) -> None:
        """Lines that an earlier sidecar counted only rebuild the state, and leave nothing to count later."""
        self.add_entries(entries, Counts(), now)
        self._early_answers.clear()

    def _note_load(self, load: Load, counts: Counts, at: float) -> None:
        self._count_early_answers(counts, before=at - STREAM_SKEW)
        # Ollama logs no unload. Until its API has answered, only the latest load is known to be there.
        others = self.on_the_cpu - {load.model} if self.served is not None else set()
        missed = load.placement is Placement.CPU and not load.cpu_requested and self.expects_gpu
        self.on_the_cpu, self.tokens_a_second = others | {load.model} if missed else others, None
        if load.placement in ON_GPU and not others:
            self.requests_on_cpu = 0
        self._count_early_answers(counts, before=math.inf)

    def _note_answers(self, requests: int, counts: Counts, ended_at: float) -> None:
        """A request that only loads a model ends with the load, and its line may come ahead of the load's last."""
        self.last_request_at, loading = max(self.last_request_at, ended_at), self.log.loading
        self._count_early_answers(counts, before=ended_at - STREAM_SKEW)
        if loading and loading.arguments and self.on_the_cpu <= {loading.model}:
            self._early_answers.append((ended_at, requests))
        else:
            self._count_if_on_the_cpu(requests, counts)

    def _count_early_answers(self, counts: Counts, *, before: float) -> None:
        while self._early_answers and self._early_answers[0][0] < before:
            self._count_if_on_the_cpu(self._early_answers.popleft()[1], counts)

    def _count_if_on_the_cpu(self, requests: int, counts: Counts) -> None:
        if self.on_the_cpu:
            counts.requests_on_cpu += requests
            self.requests_on_cpu += requests

    def _note(self, fact: facts.Fact, counts: Counts, at: float, now: float) -> None:
        self.suspicions += isinstance(fact, _SUSPICIOUS)
        if isinstance(fact, facts.LoadFact | facts.LoadBegan):
            self.loading_seen_at = at
        match fact:
            case facts.AccessLines():
                requests = read_requests(fact.text)
                if requests.seconds:
                    counts.requests = counts.requests.plus(requests.seconds)
                    ended_at = min(stamp_seconds(requests.last_line or "") or at, now)
                    self._note_answers(len(requests.seconds), counts, ended_at)
                if requests.pull_ended:
                    self.pull_began_at = None
            case facts.RequestSeen():
                self.last_request_at = max(self.last_request_at, at)
                if not self.container.engine.logs_requests:  # whose access lines are counted
                    self._count_if_on_the_cpu(fact.ended, counts)
            case facts.Timing():
                counts.add_timing(fact)
                if not fact.of_the_prompt and fact.tokens > 1 and fact.seconds:
                    self.tokens_a_second = fact.tokens / fact.seconds
            case facts.PullBegan():
                self.pull_began_at = at
            case facts.ModelUnloaded():
                self.models_changed_at = now
            case facts.ContextError():
                counts.context_errors[cuda.label_of(fact.code)] += 1 + fact.repeats
            case facts.CudaInitFailed():
                counts.init_failures += 1

    def add_probe(self, probed: ProbeReading) -> None:
        probe = self.probe = probed.probe
        self.suspicions_probed = probed.suspicions
        if probe.access is Access.DENIED:
            self.denied = self.was_denied = True
            self.first_denied_at = self.first_denied_at or probe.at
        elif probe.access is Access.BROKEN:
            self.denied = False
        elif probe.access is Access.OPEN:
            if self.was_denied:
                self.restored_at, self._suspicions_at_restoration = probe.at, probed.suspicions
            self.denied = self.was_denied = False
            self._suspicions_cleared = probed.suspicions

    def add_sample(self, sampled: ActivityReading) -> None:
        unbroken = self.sampled is not None and not has_passed(_LONGEST_GAP, self.sampled.at, sampled.since)
        since = self.quiet_since if unbroken and self.quiet_since else sampled.since
        self.sampled, self.quiet_since = sampled, None if sampled.busy or sampled.problem else since

    def add_api(self, read: ApiReading) -> None:
        if read.models is None:
            self.api_failures += 1
            if self.api_failures >= _API_FAILURES_THAT_COUNT and not self.is_loading(read.at):
                self.served, self.api_problem, self.api_up_since = None, read.problem, None
            return
        self._settle_a_silent_load(read)
        before = {model.name: model.expires_at for model in self.served or ()}
        after = {model.name: model.expires_at for model in read.models}
        self.first_listed_at = {name: self.first_listed_at.get(name, read.at) for name in after}
        if self._may_have_left_unlisted(read):
            self.unloaded_at = read.at
        if self.served is not None and before.keys() != after.keys():
            self.models_changed_at = read.at
            arrived = after.keys() - before.keys()
            self.loaded_while_denied = (self.loaded_while_denied & after.keys()) | (arrived if self.denied else set())
            # Between two polls, a model that expired looks like one that a request evicted just before its expiry.
            self.unloaded_at = None if arrived else read.at
        # A model's expiry moves after each request, which replaces access lines if the log is unreadable.
        if self.log_problem and any(before.get(name) != expiry for name, expiry in after.items()):
            self.last_request_at = read.at
        loaded = {model.key for model in (*(self.served or ()), *read.models) if model.key}
        self.fault_seen_at |= dict.fromkeys(loaded & self.fault_seen_at.keys(), read.at)
        self.served, self.served_at, self.api_failures, self.api_problem = read.models, read.at, 0, None
        self.api_up_since = self.api_up_since or read.at

    def _may_have_left_unlisted(self, read: ApiReading) -> bool:
        """A model can come and go between two polls, or go just before the first."""
        listed, loads = {model.key for model in read.models or ()}, self.log.run.loads
        if self.served_at:
            return self._load_ended_at > self.served_at and next(reversed(loads), None) not in listed
        return bool(loads.keys() - listed) or bool(self.log_problem) or not (loads or self.log.version)

    def _settle_a_silent_load(self, read: ApiReading) -> None:
        """Rotation can take a load's last lines. Ollama's expiry moves with the clock until the load has ended."""
        loading, before = self.log.loading, {model.key: model for model in self.served or ()}
        if loading is None or self.served_at - self.loading_seen_at < SILENT_LOAD:
            return
        now = {model.key: model for model in read.models or ()}
        keys = [loading.model] if loading.model else now.keys()
        if keys and all(
            key in now and key in before and not now[key].busy and now[key].expires_at == before[key].expires_at
            for key in keys
        ):
            self.log.abandon_load()
            self.models_changed_at = read.at

    def is_loading(self, now: float) -> bool:
        """A big model logs nothing for minutes. Load lines that follow no runner's start count only briefly."""
        loading = self.log.loading
        return loading is not None and now - self.loading_seen_at < (600 if loading.arguments else 5)

    @property
    def load_failed_at(self) -> float | None:
        """Of the latest load. Ollama may go on listing its model for seconds, and holds requests for it meanwhile."""
        latest = self.log.run.latest_load
        return self._load_ended_at if latest and latest.placement is Placement.FAILED else None

    def awaits_its_listing(self, now: float) -> bool:
        """From Ollama 0.30 the API lists a model only some time after the log has called its load finished."""
        latest = self.log.run.latest_load
        if (
            latest is None
            or latest.placement is Placement.FAILED
            or has_passed(_LISTED_WITHIN, self.loading_seen_at, now)
        ):
            return False
        return latest.model not in {model.key for model in self.served or ()}
