"""When to start a trial of a server that found no card at its start, and when its restart would be a repeat. Pure."""

from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.snapshot import Assessment
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.policy.decision import Decision, Limits, Reason, Situation
from staygpu_watchdog.policy.permission import forbidden, needs_the_label

_FIRST_PAUSE, _PAUSE_AFTER_A_PASS = 10, 900
_NO_CURE = "A trial finds the card, but a restart did not. Check what its entrypoint sets, then run `staygpu resume`."


def decide_trial(seen: Assessment, situation: Situation, limits: Limits) -> Decision:
    container, trial = seen.container, situation.discovery
    if veto := needs_the_label(seen) or forbidden(container, situation, limits):
        return Decision(f"No trial checks whether a restart would find the card. {veto.why}")
    if not container.engine.discovery_script:
        return Decision("No trial container can show whether a restart would find the card, so none is made.")
    if trial is None or trial.passed:
        return Decision("Checking whether a restart would find the card.", jobs=() if trial else (Job.TRY_DISCOVERY,))
    jobs = (Job.TRY_DISCOVERY,) if trial.is_due_again(_FIRST_PAUSE, situation) else ()
    if trial.passed is None:
        return Decision(f"A restart needs a trial container first, and none can run: {trial.detail}.", jobs=jobs)
    why = f"A restart would not help now: {trial.detail}."
    return Decision(why, jobs=jobs, hazard=why)


def already_restarted(seen: Assessment, fault: Fault, situation: Situation) -> Decision | None:
    """After a restart that did not help, the next needs a trial that failed and then one that passed."""
    entry, trial = situation.restarts, situation.discovery
    last = next((old for old in reversed(entry.attempts) if old.restarted), None)
    if not (last and fault.cause is last.cause is Cause.STARTED_BEFORE_DRIVER and last.outcome is Outcome.FAILURE):
        return None
    is_forgiven = last.began < max(entry.forgiven_at, situation.pause.resumed_at)
    if is_forgiven or last.run.container != seen.container.run.container:
        return None
    is_due = trial is None or trial.is_due_again(_PAUSE_AFTER_A_PASS, situation)
    return Decision(_NO_CURE, Reason.NOT_CURED, (Job.TRY_DISCOVERY,) if is_due else (), hazard=_NO_CURE)
