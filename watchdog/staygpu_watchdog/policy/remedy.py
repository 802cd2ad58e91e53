"""Picks the mildest remedy for a container, and has that remedy's own policy decide."""

from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.model.value import replace
from staygpu_exporter.text import listed
from staygpu_watchdog.attempt import Outcome, describe_attempt, holds_turn
from staygpu_watchdog.policy.decision import OWNER_HOLDS, Decision, Limits, Reason, Situation
from staygpu_watchdog.policy.kill_runner import decide_kill, failed_kill
from staygpu_watchdog.policy.late_driver import decide_trial
from staygpu_watchdog.policy.move_back import can_move, decide_move
from staygpu_watchdog.policy.permission import needs_the_label
from staygpu_watchdog.policy.restart import decide_restart, restart_hazard, why_not_restartable
from staygpu_watchdog.policy.start import decide_start

NOTHING_TO_DO = Decision("No restart is needed.")


def decide(seen: Assessment, situation: Situation, limits: Limits) -> Decision:
    decision = _choose(seen, situation, limits)
    hazard = decision.why if decision.held is Reason.NOT_RESTARTABLE else restart_hazard(seen, situation)
    return replace(decision, hazard=decision.hazard or hazard) if seen.faults else decision


def _choose(seen: Assessment, situation: Situation, limits: Limits) -> Decision:
    if attempt := situation.restarts.open or situation.starts.open or situation.kills.open:
        takes_turn = attempt.remedy is Remedy.RESTART and holds_turn(attempt, situation.now)
        return Decision(describe_attempt(attempt), takes_turn=takes_turn, remedy=attempt.remedy)
    if seen.fault_for(Remedy.START):
        return replace(decide_start(seen, situation, limits), remedy=Remedy.START)
    if stuck := seen.fault_of(Cause.SERVER_STUCK):  # before a move ends, which may be waiting for that very runner
        return _for_a_hang(seen, stuck, situation, limits)
    if attempt := situation.moves.open:
        return Decision(describe_attempt(attempt), remedy=attempt.remedy)
    leak = seen.fault_of(Cause.RUNNER_LEAKED)
    kill = replace(decide_kill(seen, leak, situation, limits), remedy=Remedy.KILL_RUNNER) if leak else None
    fault = seen.fault_for(Remedy.RESTART) or seen.fault_for(Remedy.MOVE_BACK)
    if kill and not (kill.held and fault):
        return kill
    if fault is None and any(each.awaits_a_trial for each in seen.faults):
        return decide_trial(seen, situation, limits)
    if fault is None:
        return _without_a_remedy(seen, limits) if seen.faults else NOTHING_TO_DO
    if fault.cause is Cause.GPU_ACCESS_LOST and situation.guarding.under_way:
        return Decision("Giving its GPU back, with no restart.", remedy=Remedy.GUARD)
    if fault.room_since is not None and not (limits.move_back_after and can_move(seen, fault)):
        why = "--move-back-after is 0" if not limits.move_back_after else "This server cannot unload a model"
        return Decision(f"{why}, so staygpu leaves the model where it is.")
    if fault.remedy is Remedy.MOVE_BACK and all(each.lacks_room for each in seen.models if each.name in fault.models):
        why = f"Loading {listed(fault.models)} again might push another model off the card. Free VRAM, or unload one."
        return Decision(why, hazard=why)
    if fault.remedy is Remedy.MOVE_BACK:
        move = decide_move(seen, fault, situation, limits)
        if not _needs_a_restart(seen, fault, move, situation, limits):
            return replace(move, remedy=Remedy.MOVE_BACK)
    return replace(decide_restart(seen, fault, situation, limits), remedy=Remedy.RESTART)


def _for_a_hang(seen: Assessment, fault: Fault, situation: Situation, limits: Limits) -> Decision:
    if fault.remedy is Remedy.KILL_RUNNER and not failed_kill(seen, fault, situation):
        return replace(decide_kill(seen, fault, situation, limits), remedy=Remedy.KILL_RUNNER)
    return replace(decide_restart(seen, fault, situation, limits), remedy=Remedy.RESTART)


def _without_a_remedy(seen: Assessment, limits: Limits) -> Decision:
    crowded = (fault for fault in seen.faults if fault.held_now and fault.models)
    if limits.move_back_after and any(can_move(seen, fault) for fault in crowded):
        return Decision("staygpu can move the model back only once the card has room for all of it.")
    return Decision("staygpu has no proven cure for this, so it leaves the container alone.")


def _needs_a_restart(seen: Assessment, fault: Fault, move: Decision, situation: Situation, limits: Limits) -> bool:
    """Only for a model that a loss left on the CPU, and that cannot be moved by --drain-timeout."""
    if fault.cause is not Cause.GPU_ACCESS_LOST or fault.never_restart or move.held in OWNER_HOLDS:
        return False
    if not can_move(seen, fault):
        return True
    if why_not_restartable(seen.container) or move.held is Reason.UNCONFIRMED:
        return False
    if situation.draining_for < limits.drain_timeout or needs_the_label(seen):
        return False
    last = situation.moves.attempts[-1] if situation.moves.attempts else None
    oldest = min(model.loaded_at for model in seen.models if model.name in fault.models)
    failed = last is not None and last.began >= oldest and last.outcome is Outcome.FAILURE
    return failed or move.held in (Reason.BUSY, Reason.BUDGET)
