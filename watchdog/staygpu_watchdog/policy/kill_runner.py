"""When to kill a runner. Pure."""

from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.snapshot import Assessment
from staygpu_watchdog.attempt import Attempt, Outcome
from staygpu_watchdog.policy.budget import over_budget
from staygpu_watchdog.policy.decision import Decision, Limits, Reason, Situation
from staygpu_watchdog.policy.permission import forbidden, needs_the_label

_CHECK_LASTS = 8
_FAILURE_MATTERS_FOR = 1800


def decide_kill(seen: Assessment, fault: Fault, situation: Situation, limits: Limits) -> Decision:
    failed = failed_kill(seen, fault, situation)
    return (
        needs_the_label(seen)
        or forbidden(seen.container, situation, limits)
        or (Decision(f"{failed.detail} `staygpu resume` allows another try.", Reason.NOT_CURED) if failed else None)
        or over_budget(situation.kills.made, limits.kills_an_hour, 3600, "kills", situation)
        or situation.unwritten("kill")
        or checked_again(seen, situation)
        or Decision("Killing the runner.", jobs=(Job.KILL_RUNNER,))
    )


def failed_kill(seen: Assessment, fault: Fault, situation: Situation) -> Attempt | None:
    """One of this very process or, for a hang, a recent one in this run after which the model did not load."""
    for old in situation.kills.attempts[-1:] if fault.cause is Cause.SERVER_STUCK else situation.kills.attempts:
        is_recent = situation.now - (old.ended or 0) < _FAILURE_MATTERS_FOR
        is_about_it = old.process == fault.process or (old.run == seen.container.run and old.models and is_recent)
        has_failed = old.outcome in (Outcome.FAILURE, Outcome.REFUSED) and old.began > situation.pause.resumed_at
        if is_about_it and has_failed and old.cause is fault.cause:
            return old
    return None


def checked_again(seen: Assessment, situation: Situation) -> Decision | None:
    """A fault stands while its sources are silent, but no remedy follows from an old proof."""
    if situation.now - min(seen.checked_at, seen.processes_at) > _CHECK_LASTS:
        return Decision("Checking it once more.", jobs=(Job.CHECK,))
    return None
