"""Carries a restart or a start out, from the decision to its outcome.

Theory of operation. An attempt goes into the journal before the runtime is called, and again at each new phase, so a
sidecar that is killed at any point finishes it without a second restart. Blocking calls run as background jobs, one at
a time for each container. A call's result is never trusted by itself: `transitions.advance` moves the attempt on only
from a listing that was made after its phase began.

Invariants: at most one open attempt for each container, at most one restart for each attempt, and a container that
staygpu stopped is started again until that works, an hour has passed or the owner pauses.
"""

from collections.abc import Sequence
from functools import partial

from staygpu_exporter.backoff import Backoff
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.container import Connect, Container, Dependent
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_exporter.model.fault import Cause, Remedy
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import listed, plain
from staygpu_watchdog.attempt import Attempt, Outcome, Phase, cured
from staygpu_watchdog.policy.decision import Preflight
from staygpu_watchdog.remedies.attempts import Attempts
from staygpu_watchdog.remedies.keep_alive import kept_in
from staygpu_watchdog.remedies.reloading import Results, as_before_a_hang, as_they_are, describe_failures, reload
from staygpu_watchdog.remedies.restart import transitions
from staygpu_watchdog.remedies.restart.restarter import NotSentError, Restarter, StoppedMeanwhileError
from staygpu_watchdog.store.journal import Journal


class Restarts:
    def __init__(self, remedy: Remedy, journal: Journal, restarter: Restarter, connect: Connect, jobs: Jobs) -> None:
        self.attempts, self._remedy = Attempts(remedy, journal, jobs), remedy
        self._journal, self._restarter, self._connect, self._clock = journal, restarter, connect, jobs.clock
        self._looking_since: float | None = None
        self._starts: dict[str, Backoff] = {}

    def begin_start(self, seen: Assessment, now: float) -> None:
        """The next step sends it."""
        name, run = seen.container.name, seen.container.run
        attempt = Attempt(
            remedy=Remedy.START, cause=Cause.START_FAILED, run=run, state=seen.state, began=now, phase_at=now
        )
        self._starts.pop(name, None)
        self.attempts.begin(name, attempt.enter(Phase.STARTING, now))

    def begin(self, seen: Assessment, preflight: Preflight, now: float) -> None:
        container, name = seen.container, seen.container.name
        # Models that an earlier restart or move never got to reload are carried over.
        earlier = [old for old in self.attempts.entry(name).attempts if old.new_run == container.run]
        for milder in (Remedy.MOVE_BACK, Remedy.KILL_RUNNER):
            earlier += [
                old for old in self._journal.contents.entry(name, milder).attempts[-1:] if old.run == container.run
            ]
        fault = seen.fault_of(Cause.SERVER_STUCK) or seen.fault_for(Remedy.RESTART) or seen.faults[0]
        is_stuck = fault.cause is Cause.SERVER_STUCK
        loaded = [model for model in seen.models if model.is_listed and not model.permanent]
        loaded = as_before_a_hang(loaded) if is_stuck else [model for model in loaded if model.meant_for_the_gpu]
        left_out = [model.name for model in seen.models if model.lacks_room]
        kept = kept_in(self._journal, container.run)
        models = as_they_are(loaded, [*kept, *(model for old in earlier for model in old.models)])
        attempt = Attempt(
            run=container.run,
            state=seen.state,
            began=now,
            phase_at=now,
            models=tuple(model for model in models if model.name not in left_out),
            dependents=container.dependents,
            cause=fault.cause,
            cut_short=not fault.stops_everything and (not seen.activity.quiet or seen.activity.has_clients),
            caveat="" if is_stuck and seen.models_at and not left_out else _not_reloaded(seen, left_out),
        )
        self._starts.pop(name, None)
        drained = "yes" if seen.activity.quiet else "gave up waiting"
        if self.attempts.begin(name, attempt, quiet=drained, preflight=preflight.detail, caveat=attempt.caveat):
            work = partial(self._restarter.restart, container, is_frozen=fault.stops_everything)
            self.attempts.hand_over(name, work, _requested)

    def advance(self, snapshot: Snapshot, *, paused: bool) -> None:
        now = snapshot.at
        looking = snapshot.listing is not None and not snapshot.listing.problem
        self._looking_since = (self._looking_since or now) if looking else None
        assessments = {seen.container.name: seen for seen in snapshot.assessments}
        for name, attempt in self.attempts.waiting().items():
            attempt, seen = self._as_the_runtime_has_it(attempt, paused=paused), assessments.get(name)
            if seen and seen.container.run == attempt.new_run and attempt.dependents and not attempt.dependents_tried:
                self.attempts.hand_over(name, partial(self._restart_dependents, attempt, seen.container), _rejoined)
                continue
            if self._looking_since:
                attempt = transitions.advance(attempt, seen, snapshot, paused=paused, looking_since=self._looking_since)
            self.attempts.record(name, attempt)
            if seen and looking and not attempt.outcome:
                self._work_on(attempt, seen, now)
        is_over = paused or all(attempt.restarted for attempt in self.attempts.open().values())
        if is_over and self._remedy is Remedy.RESTART:
            self._restarter.withdraw()

    def _as_the_runtime_has_it(self, attempt: Attempt, *, paused: bool) -> Attempt:
        """A marker that is still in place proves that the request was sent. A pause withdraws it."""
        if attempt.restarted or not self._restarter.is_waiting(attempt.run):
            return attempt
        return replace(attempt, phase=Phase.RESTARTING if paused else Phase.REQUESTED)

    def _work_on(self, attempt: Attempt, seen: Assessment, now: float) -> None:
        container, name = seen.container, seen.container.name
        if attempt.phase is Phase.STARTING and container.stopped_at is not None:
            if now >= (retry := self._starts.setdefault(name, Backoff(first=2, longest=30))).due:
                retry.fail(now)
                self.attempts.hand_over(name, partial(self._restarter.start, container), _started)
        elif attempt.phase is Phase.RELOADING:
            self.attempts.hand_over(name, partial(reload, attempt.models, seen, self._connect), _reloaded)

    def _restart_dependents(self, attempt: Attempt, server: Container) -> dict[Dependent, SourceError]:
        errors = {}
        for dependent in attempt.dependents:
            try:
                self._restarter.restart_dependent(dependent, server, attempt.began + self._clock.skew())
            except NotFoundError:
                pass
            except SourceError as error:
                errors[dependent] = error
        return errors


def _requested(attempt: Attempt, error: SourceError | None, now: float) -> Attempt:
    if isinstance(error, NotSentError):
        return attempt.end(Outcome.CANCELLED, f"No restart was sent: {error}.", now)
    if isinstance(error, StoppedMeanwhileError):
        return attempt.end(Outcome.CANCELLED, "Someone stopped it during the restart, so it stays stopped.", now)
    if isinstance(error, ForbiddenError):
        return attempt.end(Outcome.REFUSED, f"The restart was refused: {error}.", now)
    return replace(attempt.enter(Phase.REQUESTED, now), detail=f"The restart failed: {error}." if error else "")


def _started(attempt: Attempt, error: SourceError | None, now: float) -> Attempt:
    if isinstance(error, ForbiddenError) and attempt.remedy is Remedy.START:
        return attempt.end(Outcome.REFUSED, f"The start was refused: {error}.", now)
    return replace(attempt, detail=f"The start failed: {error}.") if error else attempt


def _reloaded(attempt: Attempt, results: Results | SourceError, now: float) -> Attempt:
    done = [] if isinstance(results, SourceError) else [name for name, error in results.items() if not error]
    attempt = replace(attempt, caveat=f"{describe_failures(results)} {attempt.caveat}".strip())
    return attempt.end(Outcome.SUCCESS, f"{cured(attempt)}{f' Reloaded {listed(done)}.' if done else ''}", now)


def _rejoined(attempt: Attempt, errors: dict[Dependent, SourceError] | SourceError, _now: float) -> Attempt:
    failed = dict.fromkeys(attempt.dependents, errors) if isinstance(errors, SourceError) else errors
    told = (f"{each.name} shared its namespaces, and could not be restarted: {why}." for each, why in failed.items())
    caveat = plain(" ".join([attempt.caveat, *told]), 600)
    return replace(attempt, dependents=tuple(failed), dependents_tried=True, caveat=caveat)


def _not_reloaded(seen: Assessment, left_out: Sequence[str]) -> str:
    may_need_a_reload = seen.activity.holds_model and not seen.activity.permanent
    if seen.sources.get("api", "no answer") and seen.container.engine.api and may_need_a_reload:
        return "Its API was out of reach, so a model that it had loaded may not be loaded or pinned again."
    return f"The card has no room for {listed(left_out)} too, so that is not loaded again." if left_out else ""
