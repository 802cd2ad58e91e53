"""When to start a container whose start failed for its GPU. Pure."""

from staygpu_exporter.model.job import Job
from staygpu_exporter.model.snapshot import Assessment
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.policy.budget import over_budget, restart_backoff
from staygpu_watchdog.policy.decision import Decision, Limits, Reason, Situation
from staygpu_watchdog.policy.permission import forbidden, needs_the_label

_FIRST_PAUSE, _TRIAL_LASTS = 10, 45


def decide_start(seen: Assessment, situation: Situation, limits: Limits) -> Decision:
    container, starts, trial = seen.container, situation.starts, situation.preflight
    if veto := needs_the_label(seen) or forbidden(container, situation, limits):
        return veto
    if container.unrestartable:
        return Decision(f"It cannot be started: {container.unrestartable}.", Reason.NOT_RESTARTABLE)
    for old in starts.attempts[-1:]:
        if old.outcome is Outcome.REFUSED and old.began > situation.pause.resumed_at:
            return Decision(f"{old.detail} Once that is mended, run `staygpu resume`.", Reason.NOT_RESTARTABLE)
    if hold := (
        over_budget(starts.made, limits.max_restarts, limits.restart_window, "starts", situation)
        or restart_backoff(starts.made, limits, situation)
        or situation.unwritten("start")
    ):
        return hold
    if trial and trial.passed is False:
        why = f"staygpu starts it once a trial passes, and none does yet: {trial.detail}."
        return Decision(why, Reason.PREFLIGHT_FAILED, situation.preflight_every(_FIRST_PAUSE))
    if trial is None or situation.now - trial.at >= _TRIAL_LASTS:
        return Decision("Checking that a start can work.", jobs=(Job.PREFLIGHT,))
    return Decision("Starting it.", jobs=(Job.START,))
