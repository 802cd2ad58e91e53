"""How an open attempt moves on, given what is seen of its container. Pure, and every phase has a deadline.

restarting -> requested -> [starting] -> verifying -> reloading
"""

from staygpu_exporter.model.fault import Cause, Remedy
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import duration_text
from staygpu_watchdog.attempt import Attempt, Outcome, Phase, cured
from staygpu_watchdog.remedies.reloading import RELOAD_WITHIN

_START_WITHIN = 3600
_VERIFY_WITHIN = 120
_STAYS_DOWN_AFTER = 15  # before that, someone else may be restarting it
_SLACK = 30


def advance(
    attempt: Attempt, seen: Assessment | None, snapshot: Snapshot, *, paused: bool, looking_since: float
) -> Attempt:
    """`seen` is None once the container is gone. Deadlines leave out the time in which the runtime was unreachable."""
    now = snapshot.at
    if seen and seen.listed_at <= attempt.phase_at:  # a listing from before this phase is stale
        return attempt
    if seen is None or seen.container.run.container != attempt.run.container:
        return attempt.end(Outcome.CANCELLED, "The container was removed or created again.", now)
    stopped_at = None if seen.container.stopped_at is None else seen.container.stopped_at - snapshot.skew
    if attempt.new_run:
        return _in_the_new_run(attempt, seen, stopped_at, now - max(attempt.phase_at, looking_since), now)
    if seen.container.run != attempt.run:
        return replace(attempt.enter(Phase.VERIFYING, now), new_run=seen.container.run, detail="")
    if stopped_at is not None:
        return _stopped(attempt, stopped_at, seen.container.stops_within, paused=paused, now=now)
    return _still_running(attempt, seen, now)


def _still_running(attempt: Attempt, seen: Assessment, now: float) -> Attempt:
    patience = seen.container.stops_within
    if seen.listed_at - attempt.phase_at < patience:
        return attempt
    if attempt.phase is Phase.RESTARTING:
        return attempt.end(Outcome.CANCELLED, "The restart was never carried out.", now)
    if attempt.detail:
        return attempt.end(Outcome.FAILURE, attempt.detail, now)
    return attempt.end(Outcome.REFUSED, f"It was not restarted within {duration_text(patience)} of the request.", now)


def _stopped(attempt: Attempt, stopped_at: float, patience: float, *, paused: bool, now: float) -> Attempt:
    if attempt.phase is not Phase.STARTING:
        if stopped_at > attempt.phase_at + patience + _SLACK:
            return attempt.end(Outcome.CANCELLED, "Someone else stopped it.", now)
        attempt = attempt.enter(Phase.STARTING, now)
    if attempt.remedy is Remedy.START and attempt.detail:  # the next try begins with a trial again
        return attempt.end(Outcome.FAILURE, attempt.detail, now)
    if paused or now - attempt.began > _START_WITHIN:
        why = "restarts were paused" if paused else f"{duration_text(_START_WITHIN)} has passed"
        told = f"It is still stopped, and {why}. Start it yourself. {attempt.detail}"
        return attempt.end(Outcome.FAILURE, told.strip(), now)
    return attempt


def _in_the_new_run(attempt: Attempt, seen: Assessment, stopped_at: float | None, waited: float, now: float) -> Attempt:
    if attempt.phase is Phase.RELOADING:
        if seen.container.run != attempt.new_run or now - attempt.phase_at > RELOAD_WITHIN:
            return attempt.end(Outcome.SUCCESS, f"{cured(attempt)} Its models were not all reloaded.", now)
        return attempt
    if seen.container.run != attempt.new_run:
        return attempt.end(Outcome.CANCELLED, "It was restarted again, and not by staygpu.", now)
    is_cured = seen.has_gpu
    if attempt.cause is Cause.SERVER_STUCK:  # if the new run has no GPU, that is a fault of its own
        is_cured = True if seen.models_at else None
    if is_cured and attempt.models and now - attempt.began < _START_WITHIN + _VERIFY_WITHIN:
        return attempt.enter(Phase.RELOADING, now)
    if is_cured:
        return attempt.end(Outcome.SUCCESS, cured(attempt), now)
    if is_cured is False:
        return attempt.end(Outcome.FAILURE, "The new run has no GPU either.", now)
    if stopped_at is not None and now - stopped_at > _STAYS_DOWN_AFTER:
        return attempt.end(Outcome.FAILURE, "The new run has ended.", now)
    if waited > _VERIFY_WITHIN:
        lack = "did not answer" if attempt.cause is Cause.SERVER_STUCK else "showed no GPU"
        return attempt.end(Outcome.FAILURE, f"The new run {lack} in {duration_text(_VERIFY_WITHIN)}.", now)
    return attempt
