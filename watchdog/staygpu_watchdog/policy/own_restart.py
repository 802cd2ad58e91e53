"""When the sidecar should exit, so that its runtime starts it again with the GPU. Pure."""

from collections.abc import Sequence

from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.job import Job
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.policy.budget import over_budget, restart_backoff
from staygpu_watchdog.policy.decision import Decision, Limits, Reason, Situation
from staygpu_watchdog.store.journal import JournalFile

_PREFLIGHT_LASTS = 30
_CURE_VOUCHES_FOR = 600


def decide_own(
    others: Sequence[Decision], journal: JournalFile, situation: Situation, limits: Limits, *, comes_back: bool
) -> Decision:
    """For a sidecar that has lost its own access. `others` are the decisions about the watched containers."""
    now, preflight, entries = situation.now, situation.preflight, journal.entries(Remedy.RESTART).values()
    if situation.guarding.under_way:
        return Decision("The guard is giving it back.")
    if refusal := situation.guarding.refusal:
        return Decision(refusal, Reason.NOT_RESTARTABLE)
    if not comes_back:
        return Decision("It has no restart policy, so it cannot restart itself.", Reason.NOT_RESTARTABLE)
    if limits.mode != "restart":
        return Decision("In observe mode it does not restart itself.", Reason.OBSERVE_MODE)
    if situation.pause.holds(now):
        return Decision("staygpu is paused.", Reason.PAUSED)
    cure_is_near = any(other.jobs and other.held in (None, Reason.BUSY) for other in others)
    if cure_is_near or any(entry.open for entry in entries):
        return Decision("It restarts itself once the other containers are cured.", Reason.QUEUED)
    made = journal.own_restarts
    if hold := over_budget(made, limits.max_restarts, limits.restart_window, "restarts", situation):
        return hold
    if hold := restart_backoff(made, limits, situation):
        return hold

    # Where no trial container can be started, a recent restart of a server proves that containers can start.
    cures = [old.began for entry in entries for old in entry.attempts if old.outcome is Outcome.SUCCESS]
    vouched_for = now - max(cures, default=0) < _CURE_VOUCHES_FOR
    if preflight and not (preflight.passed or (preflight.passed is None and vouched_for)):
        why = f"It might not come back: {preflight.detail}."
        return Decision(why, Reason.PREFLIGHT_FAILED, situation.preflight_every(_PREFLIGHT_LASTS))
    if preflight is None or now - preflight.at >= _PREFLIGHT_LASTS:
        return Decision("Checking that a restart can work.", jobs=(Job.PREFLIGHT,))
    return Decision("Exiting, to be started again with the GPU.", jobs=(Job.RESTART,))
