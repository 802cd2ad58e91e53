"""Keeps each exposed container guarded.

Theory of operation. A scope lasts for one run, so each run is guarded once. A call to systemd counts only when a later
probe opens the GPU or, if none was denied, cannot tell. Otherwise the guard gives the run up and the restart follows.
systemd's list is read again now and then, and before anything is done about a loss. No reload or update shortens it, so
a list that was whole and no longer is shows an admin's wish. The journal has the runs whose list was whole.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Protocol

from msgspec import Struct, field

from staygpu_exporter.assess.exposure import is_exposed
from staygpu_exporter.backoff import Backoff
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.explain.exposure import exposure_of
from staygpu_exporter.model.change import Change, Notice
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.readings import Access, Gpu, Probe
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import asdict, replace
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.guarding import WITHDRAWN, GuardChange, Guarding
from staygpu_watchdog.policy.decision import Decision
from staygpu_watchdog.remedies.guard.devices import BusError, CannotGuardError
from staygpu_watchdog.store.journal import Journal

_PROBE_WITHIN = 30
_PATIENCE = 10
_READ_AGAIN_AFTER = 15
_MOST_RUNS = 200
_OWN_NVML_WITHIN = 20


class Guard(Protocol):
    def __call__(self, container: Container, gpus: Sequence[Gpu], *, apply: bool) -> bool:
        """Whether systemd lists its devices, after being told of them if `apply`. Blocks, or raises SourceError."""


def why_no_guard(container: Container, *, enabled: bool) -> str | None:
    if container.platform.name == "kubernetes":
        return "the guard cannot work on Kubernetes; use the permanent fix"
    return None if enabled else "--guard is off"


def _telling_probe(seen: Assessment) -> Probe | None:
    """A loss lasts until a probe opens the GPU, whatever becomes of the probes between."""
    if seen.failed_probe and seen.probe and seen.probe.is_unanswered:
        return replace(seen.failed_probe, is_unanswered=True)
    return seen.failed_probe or seen.probe


class _Run(Struct, kw_only=True):
    first_seen: float
    listed: bool | None = None  # None until systemd has been asked
    read_at: float = 0.0
    applied_at: float | None = None  # while a probe has yet to verify it
    denied_after: bool = False  # the guard did not help, and is not tried again until a probe opens the GPU
    problem: str | None = None
    retry: Backoff = field(default_factory=lambda: Backoff(first=2, longest=300))
    was_lost: bool = False
    patient_until: float = math.inf  # after an error that may pass, a restart waits this long for the retries


class Guards:
    def __init__(self, guard: Guard | None, journal: Journal, jobs: Jobs) -> None:
        self._journal = journal
        self._gpus: Sequence[Gpu] = ()
        self._guard, self._jobs, self._clock = guard, jobs, jobs.clock
        self._runs: dict[RunId, _Run] = {}
        self.changes: list[Change] = []  # for the watchdog to take
        self.probes: set[str] = set()  # the containers that it needs probed
        self.outcomes: dict[str, Counter[Outcome]] = {}  # by container name

    def step(self, snapshot: Snapshot, forbidden: Callable[[Container], Decision | None]) -> Mapping[RunId, Guarding]:
        """How it stands with each running container that is exposed, the sidecar's own among them."""
        listing, self.probes, standing = snapshot.listing, set(), {}
        if not listing or listing.problem:
            return {}
        running = (seen for seen in snapshot.assessments if seen.container.running)
        subjects = [(seen.container, _telling_probe(seen)) for seen in running]
        # NVML numbers the cards that it is given, so the indices are the host's only if that is all of them.
        self._gpus = snapshot.host.gpus if snapshot.host and not (listing.own and listing.own.grant.cards) else ()
        if listing.own:
            subjects.append((listing.own, self._own_probe(listing.own, snapshot)))
        for container, probe in subjects:
            if is_exposed(container, probe):
                standing[container.run] = self._tend(container, probe, forbidden(container), snapshot.at)
        known = {container.run for container in (*listing.watched, listing.own) if container}
        self._runs = {run: state for run, state in self._runs.items() if run in known}
        self.outcomes = {each.name: self.outcomes.get(each.name, Counter()) for each in listing.watched}
        return standing

    def _own_probe(self, own: Container, snapshot: Snapshot) -> Probe:
        """The NVML child opens the sidecar's own node. After a failure it waits before it looks again."""
        lost, state = bool(snapshot.host and snapshot.host.own_access_lost), self._runs.get(own.run)
        stale = lost and state and state.applied_at and snapshot.at - state.applied_at < _OWN_NVML_WITHIN
        return Probe(Access.DENIED if lost else Access.OPEN, at=0 if stale else snapshot.at)

    def _tend(self, container: Container, probe: Probe | None, veto: Decision | None, now: float) -> Guarding:
        if problem := why_no_guard(container, enabled=self._guard is not None):
            return Guarding(problem=problem)
        state = self._runs.setdefault(container.run, _Run(first_seen=now))
        trying = Guarding(under_way=not veto and now < state.patient_until, problem=state.problem)
        lost = probe is not None and probe.access is Access.DENIED
        if container.run in self._journal.contents.guarded and state.applied_at is None:
            is_a_new_loss = lost and not state.denied_after and probe is not None and state.read_at < probe.at
            is_unread = state.listed is None or is_a_new_loss
            if now >= state.retry.due and (is_unread or now - state.read_at >= _READ_AGAIN_AFTER):
                self._start(container, state, apply=False)
            if state.listed is False:
                if probe and not lost and probe.at < state.read_at:  # a routine probe opens no card
                    self.probes.add(container.name)
                return Guarding(problem=WITHDRAWN, is_withdrawn=True)
            if is_unread:
                return trying
            if not lost and not state.denied_after:
                return Guarding(holds=True)
        if self._jobs.is_running("guard", container.run):
            return trying
        if state.applied_at is not None and not self._verify(container, state, probe, now):
            self.probes.add(container.name)
            return Guarding(holds=not (state.was_lost or lost), under_way=True)

        state.denied_after &= lost
        if state.denied_after:
            return Guarding(problem="systemd lists its devices, and they still do not open")
        if state.listed and not lost:
            return Guarding(holds=True)
        if veto and state.listed is not None:
            return Guarding(problem=veto.why.rstrip("."))
        # Probe first, since the guard would wipe out the proof of a loss.
        if probe is None and container.wants_gpu and now - state.first_seen < _PROBE_WITHIN:
            self.probes.add(container.name)
            return Guarding(under_way=not veto)
        if now >= state.retry.due or (lost and not state.was_lost and state.retry.due < math.inf):
            state.was_lost = lost
            self._start(container, state, apply=not veto)
        return trying

    def _start(self, container: Container, state: _Run, *, apply: bool) -> None:
        asked_at = self._clock.now()

        def answered(listed: bool | SourceError) -> None:
            if apply and listed is False:
                listed = SourceError("systemd did not keep the list of devices")
            if isinstance(listed, SourceError):
                self._failed(container, state, listed, counts=apply)
            else:
                self._note_listed(container, state, listed)
                state.listed, state.read_at, state.problem = listed, asked_at, None
                state.retry.reset()
                state.applied_at, state.patient_until = self._clock.now() if apply else None, math.inf

        assert self._guard
        self._jobs.start(("guard", container.run), partial(self._guard, container, self._gpus, apply=apply), answered)

    def _note_listed(self, container: Container, state: _Run, listed: bool) -> None:
        guarded = self._journal.contents.guarded
        if listed and container.run not in guarded:
            self._journal.note(guarded=(*guarded, container.run)[-_MOST_RUNS:])
        elif container.run in guarded and not listed and state.listed is not False:
            self._tell(container, None, Guarding(problem=WITHDRAWN).sentence)

    def _verify(self, container: Container, state: _Run, probe: Probe | None, now: float) -> bool:
        """False while the probe is still to come."""
        assert state.applied_at is not None
        is_later = probe is not None and state.applied_at <= probe.at
        if state.was_lost and probe and probe.is_unanswered:
            return False
        if not is_later and container.wants_gpu and now - state.applied_at < 2 * _PROBE_WITHIN:
            return False
        state.applied_at = None
        state.denied_after = probe is not None and probe.access is Access.DENIED
        if state.denied_after:
            self._tell(container, Outcome.FAILURE, "The guard did not give its GPU back.")
        else:
            told = "The guard gave its GPU back, with no restart." if state.was_lost else Guarding(holds=True).sentence
            self._tell(container, Outcome.SUCCESS, told)
            state.was_lost = False
        return True

    def _failed(self, container: Container, state: _Run, error: SourceError, *, counts: bool) -> None:
        lasting = isinstance(error, CannotGuardError) and container.run not in self._journal.contents.guarded
        state.retry.fail(math.inf if lasting else self._clock.now())
        if not state.problem:
            state.patient_until = self._clock.now() + (_PATIENCE if isinstance(error, BusError) else 0)
        if counts and not state.problem:
            fix = None if state.was_lost else exposure_of(container, None).permanent_fix
            sentence = Guarding(problem=str(error)).sentence
            self._tell(container, None if lasting else Outcome.FAILURE, sentence, advice=fix)
        state.problem = str(error)

    def _tell(self, container: Container, outcome: Outcome | None, text: str, **details: object) -> None:
        if outcome:
            self.outcomes.setdefault(container.name, Counter())[outcome] += 1
        worked, state = outcome is Outcome.SUCCESS, self._runs.get(container.run)
        told = Notice(text=text, level="info" if worked else "warning", container=container.name, details=details)
        is_a_cure = outcome and state and state.was_lost
        self.changes.append(GuardChange(**asdict(told), run=container.run, worked=worked) if is_a_cure else told)
