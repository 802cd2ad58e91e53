"""Carries a restart out, from the decision to its outcome.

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
from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import listed, plain
from staygpu_watchdog.attempt import Attempt, Outcome, Phase
from staygpu_watchdog.policy.decision import Preflight
from staygpu_watchdog.remedies.attempts import Attempts
from staygpu_watchdog.remedies.keep_alive import kept_in
from staygpu_watchdog.remedies.reloading import as_they_are, describe_failures, reload
from staygpu_watchdog.remedies.restart import transitions
from staygpu_watchdog.remedies.restart.restarter import NotSentError, Restarter, StoppedMeanwhileError
from staygpu_watchdog.store.journal import Journal


class Restarts:
    def __init__(self, journal: Journal, restarter: Restarter, connect: Connect, jobs: Jobs) -> None:
        self.attempts = Attempts(Remedy.RESTART, journal, jobs)
        self._journal, self._restarter, self._connect, self._clock = journal, restarter, connect, jobs.clock
        self._looking_since: float | None = None
        self._starts: dict[str, Backoff] = {}

    def begin(self, seen: Assessment, preflight: Preflight, now: float) -> None:
        container, name = seen.container, seen.container.name
        # Models that an earlier restart or move never got to reload are carried over.
        earlier = [old for old in self.attempts.entry(name).attempts if old.new_run == container.run]
        last_move = self._journal.contents.entry(name, Remedy.MOVE_BACK).attempts[-1:]
        earlier += [old for old in last_move if old.run == container.run]
        loaded = (model for model in seen.models if model.is_listed and model.meant_for_the_gpu and not model.permanent)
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
            cause=(seen.fault_for(Remedy.RESTART) or seen.faults[0]).cause,
            cut_short=not seen.activity.quiet or seen.activity.has_clients,
            caveat=_not_reloaded(seen, left_out),
        )
        self._starts.pop(name, None)
        drained = "yes" if seen.activity.quiet else "gave up waiting"
        if self.attempts.begin(name, attempt, quiet=drained, preflight=preflight.detail, caveat=attempt.caveat):
            self.attempts.hand_over(name, partial(self._restarter.restart, container), _requested)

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
        if paused or all(attempt.restarted for attempt in self.attempts.open().values()):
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


def _started(attempt: Attempt, error: SourceError | None, _now: float) -> Attempt:
    return replace(attempt, detail=f"The start failed: {error}.") if error else attempt


def _reloaded(attempt: Attempt, results: dict[str, SourceError | None] | SourceError, now: float) -> Attempt:
    done = [] if isinstance(results, SourceError) else [name for name, error in results.items() if not error]
    attempt = replace(attempt, caveat=f"{describe_failures(results)} {attempt.caveat}".strip())
    return attempt.end(Outcome.SUCCESS, f"It has the GPU again.{f' Reloaded {listed(done)}.' if done else ''}", now)


def _rejoined(attempt: Attempt, errors: dict[Dependent, SourceError] | SourceError, _now: float) -> Attempt:
    failed = dict.fromkeys(attempt.dependents, errors) if isinstance(errors, SourceError) else errors
    told = (f"{each.name} shared its namespaces, and could not be restarted: {why}." for each, why in failed.items())
    caveat = plain(" ".join([attempt.caveat, *told]), 600)
    return replace(attempt, dependents=tuple(failed), dependents_tried=True, caveat=caveat)


def _not_reloaded(seen: Assessment, left_out: Sequence[str]) -> str:
    if seen.sources.get("api", "no answer") and seen.container.engine.api and seen.activity.holds_model:
        return "Its API was out of reach, so a model that it had loaded may not be loaded or pinned again."
    return f"The card has no room for {listed(left_out)} too, so that is not loaded again." if left_out else ""
