"""When to restart a container. A pure function: the first rule that has something to say decides.

Invariants: no restart without a proof from a probe, a check or a trial (or --trust-log), none beyond the budget, and
no wait without a reason.
"""

from staygpu_exporter.backoff import pause_after
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU, State
from staygpu_exporter.text import DAY, duration_text, listed
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.policy.budget import over_budget, restart_backoff
from staygpu_watchdog.policy.decision import DRIVER_UPGRADED, Decision, Limits, Reason, Situation
from staygpu_watchdog.policy.kill_runner import checked_again
from staygpu_watchdog.policy.late_driver import already_restarted
from staygpu_watchdog.policy.permission import forbidden, needs_the_label

_FAILURES_THAT_HOLD = 2
_FIRST_RELAPSE_HOLD, _LONGEST_RELAPSE_HOLD = 600, 7 * DAY
_NOT_CURED = "Two restarts in a row did not cure it. Check the host, then run `staygpu resume`."
_AFTER_A_CANCEL = 10
_PREFLIGHT_RETRY, _PREFLIGHT_RETRY_NOT_CURED, _PREFLIGHT_LASTS = 20, 60, 45
_PROBE_LASTS = 27  # a probe's time is that of its start, and it may run for 25 seconds
_FIRST_SAMPLE_WITHIN = 3
_PREPARE_WITHIN = 5


def decide_restart(seen: Assessment, fault: Fault, situation: Situation, limits: Limits) -> Decision:
    return (
        _not_allowed(seen, fault, situation, limits)
        or already_restarted(seen, fault, situation)
        or _tried_too_often(seen, situation, limits)
        or situation.unwritten("restart")
        or _would_not_work(seen, situation)
        or (Decision(why, Reason.NOT_RESTARTABLE) if (why := _would_unpin(seen)) else None)
        or (_before_ending_a_hang if fault.cause is Cause.SERVER_STUCK else _before_regaining_the_gpu)(
            seen, fault, situation, limits
        )
        or Decision("Restarting it.", jobs=(Job.RESTART,), takes_turn=True)
    )


def restart_hazard(seen: Assessment, situation: Situation) -> str | None:
    """Why a restart would do harm or no good, whoever made it. It holds in observe mode and during a pause too."""
    not_cured = situation.restarts.failures_in_a_row(situation.pause.resumed_at) >= _FAILURES_THAT_HOLD
    relapsing = _relapsing(seen, situation)
    futile = _NOT_CURED if not_cured else relapsing.why if relapsing else None
    obstacle = why_not_restartable(seen.container) or situation.guarding.refusal
    return _would_not_come_back(seen, situation) or obstacle or _would_unpin(seen) or futile


def why_not_restartable(container: Container) -> str | None:
    if container.unrestartable:
        return f"It cannot be restarted: {container.unrestartable}."
    if names := [dependent.name for dependent in container.dependents if not dependent.may_restart]:
        return (
            f"A restart would cut off {listed(names)}, which shares its network or another namespace. "
            "With the label staygpu.mode=restart, and without --rm, staygpu restarts such a container afterwards."
        )
    return None


def _would_unpin(seen: Assessment) -> str | None:
    """With no model on the GPU, a restart that brings some back is the lesser harm, and says which it leaves out."""
    names = [model.name for model in seen.models if model.lacks_room and model.pinned]
    if names and any(model.placement in ON_GPU for model in seen.models):
        return f"After a restart the pinned {listed(names)} might not fit. Free some VRAM, or unload a model."
    return None


def _not_allowed(seen: Assessment, fault: Fault, situation: Situation, limits: Limits) -> Decision | None:
    container, pause = seen.container, situation.pause
    if veto := needs_the_label(seen) or forbidden(container, situation, limits):
        return veto
    if not (limits.trust_log or fault.proof):
        problem = seen.probe.detail if seen.probe else "it has not run"
        return Decision(f"The probe cannot confirm the loss: {problem}. See --trust-log.", Reason.UNCONFIRMED)
    if obstacle := why_not_restartable(container) or situation.guarding.refusal:
        return Decision(obstacle, Reason.NOT_RESTARTABLE)
    for old in situation.restarts.attempts:
        if old.outcome is Outcome.REFUSED and old.run == container.run and old.began > pause.resumed_at:
            return Decision(f"{old.detail} Once that is mended, run `staygpu resume`.", Reason.NOT_RESTARTABLE)
    return None


def _tried_too_often(seen: Assessment, situation: Situation, limits: Limits) -> Decision | None:
    entry = situation.restarts
    if entry.failures_in_a_row(situation.pause.resumed_at) >= _FAILURES_THAT_HOLD:
        return Decision(_NOT_CURED, Reason.NOT_CURED, situation.preflight_every(_PREFLIGHT_RETRY_NOT_CURED))
    cancelled_at = entry.attempts[-1].began if entry.attempts and not entry.attempts[-1].costs_budget else 0
    return (
        over_budget(entry.made, limits.max_restarts, limits.restart_window, "restarts", situation)
        or _relapsing(seen, situation)
        or restart_backoff(entry.made, limits, situation, cancelled_at + _AFTER_A_CANCEL)
    )


def _relapsing(seen: Assessment, situation: Situation) -> Decision | None:
    relapses = situation.restarts.relapses_in_a_row(situation.pause.resumed_at)
    if len(relapses) < 2:
        return None
    due = relapses[0] + pause_after(len(relapses) - 1, _FIRST_RELAPSE_HOLD, _LONGEST_RELAPSE_HOLD)
    if seen.container.platform.name == "kubernetes":
        trigger = "The usual trigger is the kubelet's static CPU manager."
    elif seen.was_updated:
        trigger = "Something runs `docker update` on it; `docker events` shows when."
    else:
        trigger = "Look for a job that runs `systemctl daemon-reload` or `docker update` again and again."
    why = f"It lost the GPU again soon after each of its last {len(relapses)} restarts. {trigger}"
    why += f" The next restart may come at {situation.time_text(due)}."
    return Decision(why, Reason.NOT_CURED) if situation.now < due else None


def _would_not_work(seen: Assessment, situation: Situation) -> Decision | None:
    if why := _would_not_come_back(seen, situation):
        return Decision(why, Reason.PREFLIGHT_FAILED, situation.preflight_every(_PREFLIGHT_RETRY))
    return None


def _would_not_come_back(seen: Assessment, situation: Situation) -> str | None:
    problems = [
        DRIVER_UPGRADED if fault.cause is Cause.DRIVER_MISMATCH else fault.proof
        for fault in seen.faults
        if fault.proof and fault.cause in (Cause.DRIVER_FAULT, Cause.DRIVER_MISMATCH)
    ]
    if situation.preflight and situation.preflight.passed is False:
        problems.append(situation.preflight.detail)
    return f"A restart would leave it stopped or without the GPU: {problems[0]}." if problems else None


def _before_ending_a_hang(seen: Assessment, fault: Fault, situation: Situation, limits: Limits) -> Decision | None:
    preflight, left = situation.preflight, limits.drain_timeout - situation.draining_for
    if situation.turn_of:
        return _queued(situation)
    if not fault.stops_everything and left > 0:
        why = f"Waiting for {duration_text(limits.drain_timeout)}, so that requests to its other models can finish."
        return Decision(why, Reason.BUSY, until=situation.now + left)
    if preflight is None or situation.now - preflight.at >= _PREFLIGHT_LASTS:
        return Decision("Checking that a restart can work.", jobs=(Job.PREFLIGHT,), takes_turn=True)
    return checked_again(seen, situation)


def _before_regaining_the_gpu(seen: Assessment, fault: Fault, situation: Situation, limits: Limits) -> Decision | None:
    wait = _prepared(_would_disturb(seen, fault, situation, limits), seen, situation, limits)
    return wait or _last_checks(seen, situation, limits)


def _queued(situation: Situation) -> Decision:
    return Decision(f"Containers restart one at a time, and it is {situation.turn_of}'s turn.", Reason.QUEUED)


def _would_disturb(seen: Assessment, fault: Fault, situation: Situation, limits: Limits) -> Decision | None:
    is_slow = seen.state is State.FALLBACK or fault.cause is Cause.STARTED_BEFORE_DRIVER
    activity, fallback = seen.activity, is_slow and seen.container.engine.api is not None
    if not fallback and activity.permanent:
        return Decision("Its model keeps the GPU and is never loaded again, so it is left alone.", Reason.BUSY)
    if not fallback and activity.holds_model and situation.now - activity.last_request_at < limits.at_risk_quiet:
        quiet = duration_text(limits.at_risk_quiet)
        why = f"A loaded model still works on the GPU. Waiting until it is unloaded, or has had no request for {quiet}."
        return Decision(why, Reason.BUSY, until=activity.last_request_at + limits.at_risk_quiet)
    if situation.turn_of:
        return _queued(situation)
    # Lines alone, which a client can forge, are no reason to cut a request to a model that works.
    is_only_logged = seen.models and not any(model.missed_the_gpu for model in seen.models)
    may_cut = fallback and not (is_only_logged and fault.cause is Cause.GPU_ACCESS_LOST)
    if activity.quiet or (may_cut and situation.draining_for >= limits.drain_timeout):
        return None
    until = situation.now + limits.drain_timeout - situation.draining_for if may_cut else None
    if not activity.busy and situation.draining_for < _FIRST_SAMPLE_WITHIN:
        return Decision("Checking that it is quiet.", jobs=(Job.SAMPLE,), until=until)
    patience = f" for up to {duration_text(limits.drain_timeout)}" if may_cut else ""
    why = f"Waiting{patience} until the container is quiet: {activity.busy or 'it may be working'}."
    return Decision(why, Reason.BUSY, (Job.SAMPLE,), until=until)


def _prepared(wait: Decision | None, seen: Assessment, situation: Situation, limits: Limits) -> Decision | None:
    """Near the end of a wait the last checks are made ahead, so that the first pause in the traffic is long enough."""
    if wait is None or wait.until is None or situation.turn_of:
        return wait
    if Job.SAMPLE not in wait.jobs and wait.until - situation.now > _PREPARE_WITHIN:
        return wait
    checks = _last_checks(seen, situation, limits)
    return replace(wait, jobs=tuple({*wait.jobs, *(checks.jobs if checks else ()), Job.SAMPLE}))


def _last_checks(seen: Assessment, situation: Situation, limits: Limits) -> Decision | None:
    preflight, probe, activity = situation.preflight, seen.probe, seen.activity
    if preflight is None or situation.now - preflight.at >= _PREFLIGHT_LASTS:
        return Decision("Checking that a restart can work.", jobs=(Job.SAMPLE, Job.PREFLIGHT), takes_turn=True)
    if not limits.trust_log and (probe is None or probe.at < preflight.at or situation.now - probe.at >= _PROBE_LASTS):
        return Decision("Checking once more that the GPU is lost.", jobs=(Job.SAMPLE, Job.PROBE), takes_turn=True)
    # Measure idleness last and act at once, since a request that arrives between the two is cut.
    if activity.quiet and (activity.is_stale or activity.measured_at < max(preflight.at, probe.at if probe else 0)):
        return Decision("Checking that it is still quiet.", jobs=(Job.SAMPLE,), takes_turn=True)
    return None
