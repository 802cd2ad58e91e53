"""Moves models from the CPU back to the GPU, by unloading them and loading them again.

unloading -> reloading -> verifying

Theory of operation. The attempt holds each model's options and keep-alive, and is journalled before the first unload.
Every way out of `unloading` leads through `reloading`, a pause and a timeout included, because an unload request clears
the pin even while requests keep the model loaded. Both calls can be repeated safely, so a new sidecar just goes on.
"""

from collections.abc import Sequence
from functools import partial

from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.container import Connect
from staygpu_exporter.model.engine import Api, Call
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.snapshot import Assessment, Model, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU, Placement
from staygpu_exporter.text import listed, plain
from staygpu_watchdog.attempt import Attempt, Outcome, Phase
from staygpu_watchdog.policy.move_back import to_move
from staygpu_watchdog.remedies.attempts import Attempts
from staygpu_watchdog.remedies.keep_alive import kept_in
from staygpu_watchdog.remedies.reloading import RELOAD_WITHIN, Results, as_they_are, describe_failures, reload
from staygpu_watchdog.store.journal import Journal

_LEAST_PATIENCE = 10
_VERIFY_WITHIN = 30
_RETRY_PAUSE, _RETRY_FOR = 10, 45
_DROPPED_AFTER = 3600


class Moves:
    def __init__(self, journal: Journal, connect: Connect, jobs: Jobs, patience: float) -> None:
        """`patience` is how long requests may keep a model loaded."""
        self.attempts = Attempts(Remedy.MOVE_BACK, journal, jobs)
        self._journal, self._connect, self._patience = journal, connect, max(patience, _LEAST_PATIENCE)
        self._unload_sent: set[str] = set()
        self._reloaded_at: dict[str, float] = {}

    def begin(self, seen: Assessment, fault: Fault, now: float) -> None:
        name, run = seen.container.name, seen.container.run
        earlier = [model for old in self.attempts.entry(name).attempts[-1:] if old.run == run for model in old.models]
        earlier, slow = [*kept_in(self._journal, run), *earlier], to_move(seen, fault)
        models = as_they_are(slow, (model for model in earlier if model.name in {each.name for each in slow}))
        attempt = Attempt(
            remedy=Remedy.MOVE_BACK,
            cause=fault.cause,
            room=fault.room,
            run=run,
            state=seen.state,
            began=now,
            phase_at=now,
            phase=Phase.UNLOADING,
            models=models,
        )
        self._unload_sent.discard(name)
        self._reloaded_at.pop(name, None)
        if self.attempts.begin(name, attempt):
            self._unload(attempt, seen)

    def advance(self, snapshot: Snapshot, *, paused: bool) -> None:
        now, longest = snapshot.at, self._patience + RELOAD_WITHIN + _DROPPED_AFTER
        for attempt, seen in self.attempts.in_their_runs(snapshot, longest, "move"):
            if attempt.phase is Phase.UNLOADING:
                attempt = self._while_unloading(attempt, seen, paused=paused, now=now)
            elif attempt.phase is Phase.VERIFYING:
                attempt = _verified(attempt, seen, now)
            self.attempts.record(seen.container.name, attempt)
            if not attempt.outcome and attempt.phase is Phase.RELOADING:
                self._reload(attempt, seen, now)

    def _while_unloading(self, attempt: Attempt, seen: Assessment, *, paused: bool, now: float) -> Attempt:
        is_current = seen.models_at > attempt.phase_at
        if paused or now - attempt.phase_at > self._patience or (is_current and not _not_yet_unloaded(attempt, seen)):
            return attempt.enter(Phase.RELOADING, now)
        api = seen.container.engine.api
        if is_current and api and api.unload_waits and seen.container.name not in self._unload_sent:
            self._unload(attempt, seen)  # the sidecar that began this may have died before it sent the request
        return attempt

    def _unload(self, attempt: Attempt, seen: Assessment) -> None:
        container, names = seen.container, [model.name for model in _not_yet_unloaded(attempt, seen)]
        assert container.engine.api
        self._unload_sent.add(container.name)
        work = partial(_unload, container.engine.api, self._connect(container), names)
        self.attempts.hand_over(container.name, work, _unloaded)

    def _reload(self, attempt: Attempt, seen: Assessment, now: float) -> None:
        container = seen.container
        if seen.complete and now - self._reloaded_at.get(container.name, 0) >= _RETRY_PAUSE:
            self._reloaded_at[container.name] = now
            self.attempts.hand_over(container.name, partial(reload, attempt.models, seen, self._connect), _reloaded)


def _not_yet_unloaded(attempt: Attempt, seen: Assessment) -> list[Model]:
    names = {model.name for model in attempt.models}
    old = (model for model in seen.models if model.name in names and model.loaded_at <= attempt.began)
    return [model for model in old if model.placement is not Placement.GPU]


def _unload(api: Api, call: Call, names: Sequence[str]) -> None:
    assert api.unload_request
    for name in names:
        call(*api.unload_request(name), 30)


def _unloaded(attempt: Attempt, error: SourceError | None, now: float) -> Attempt:
    if error:
        return replace(attempt.enter(Phase.RELOADING, now), detail=f"The unload failed: {error}.")
    return attempt.enter(Phase.UNLOADING, now)


def _reloaded(attempt: Attempt, results: Results | SourceError, now: float) -> Attempt:
    """No client may ever ask for a pinned model, so its load is tried a few times."""
    failed = [model for model in attempt.models if isinstance(results, SourceError) or results.get(model.name)]
    if any(model.pinned for model in failed) and now - attempt.phase_at < _RETRY_FOR:
        return attempt
    errors = f"{attempt.detail} {describe_failures(results)}".strip()
    return replace(attempt.enter(Phase.VERIFYING, now), detail=errors)


def _verified(attempt: Attempt, seen: Assessment, now: float) -> Attempt:
    names = [model.name for model in attempt.models]
    models = [model for model in seen.models if model.name in names]
    is_placed = all(model.placement is not Placement.UNKNOWN for model in models)
    is_known = seen.models_at > attempt.phase_at and not seen.is_settling and is_placed
    # After a loss, a model that is larger than the card is as far back as it can be.
    wanted = ON_GPU if attempt.cause is Cause.GPU_ACCESS_LOST else (Placement.GPU,)
    missed = [model.name for model in models if model.placement not in wanted]
    failed = attempt.detail and len(models) < len(names)
    if is_known and not missed and not failed:
        unloaded = f"Unloaded {listed(names)} from the CPU. Its next load gets the GPU."
        moved = f"Moved {listed(names)} back to the GPU, with no restart."
        return attempt.end(Outcome.SUCCESS, moved if models else unloaded, now)
    if now - attempt.phase_at < (3 if is_known else _VERIFY_WITHIN):
        return attempt
    if not is_known:
        why = "staygpu cannot tell where it runs now"
    elif _not_yet_unloaded(attempt, seen):
        why = "it stayed loaded"
    else:
        why = "it did not load there"
    told = f"Could not move {listed(missed or names)} back to the GPU: {why}. {attempt.detail}"
    return attempt.end(Outcome.FAILURE, plain(told, 500), now)
