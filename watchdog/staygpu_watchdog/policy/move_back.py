"""When to move a model back to the GPU. Pure."""

from staygpu_exporter.model.fault import Cause, Fault
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.snapshot import Assessment, Model
from staygpu_exporter.text import duration_text, listed
from staygpu_watchdog.attempt import Outcome
from staygpu_watchdog.policy.budget import over_budget
from staygpu_watchdog.policy.decision import Decision, Limits, Reason, Situation
from staygpu_watchdog.policy.permission import forbidden

_AFTER_A_FAILURE = 30
_MORE_ROOM = 1.1


def can_move(seen: Assessment, fault: Fault) -> bool:
    api = seen.container.engine.api
    return bool(api and api.unload_request) and not any(m.permanent for m in seen.models if m.name in fault.models)


def to_move(seen: Assessment, fault: Fault) -> list[Model]:
    return [model for model in seen.models if model.name in fault.models and model.is_listed and not model.lacks_room]


def decide_move(seen: Assessment, fault: Fault, situation: Situation, limits: Limits) -> Decision:
    api, moves = seen.container.engine.api, situation.moves
    names = [model.name for model in to_move(seen, fault)]
    if veto := forbidden(seen.container, situation, limits) or situation.unwritten("move"):
        return veto
    if not names or seen.sources.get("api"):
        return Decision("A move needs the server's API, which does not answer or list the model.", Reason.UNCONFIRMED)
    if fault.room_since is not None and fault.room <= _room_that_failed(seen, fault, situation) * _MORE_ROOM:
        return Decision("A move did not help, and there is no more room now than then.", Reason.NOT_CURED)
    if hold := over_budget(moves.made, limits.moves_an_hour, 3600, "moves", situation):
        return hold
    failed_at = moves.attempts[-1].ended if moves.attempts and moves.attempts[-1].outcome is Outcome.FAILURE else None
    if fault.room_since is not None and (wait := _wait_for_room(fault, situation, limits)):
        return wait
    if failed_at and (hold := situation.wait("The last move failed.", Reason.BACKOFF, failed_at + _AFTER_A_FAILURE)):
        return hold
    if seen.is_settling:  # a load that is under way may take the room
        return Decision("Checking what is loaded.")
    # After a proven loss every request is slow, so an engine that lets them finish is not waited for.
    is_urgent = fault.cause is Cause.GPU_ACCESS_LOST and not fault.never_restart
    if not (is_urgent and api and api.unload_waits) and (wait := _wait_for_quiet(seen)):
        return wait
    return Decision(f"Moving {listed(names)} back to the GPU.", jobs=(Job.MOVE_BACK,))


def _wait_for_quiet(seen: Assessment) -> Decision | None:
    if seen.activity.busy:
        return Decision(f"Waiting until the container is quiet: {seen.activity.busy}.", Reason.BUSY, (Job.SAMPLE,))
    if not seen.activity.quiet:
        return Decision("Checking that it is quiet.", jobs=(Job.SAMPLE,))
    if seen.processes_at < seen.activity.quiet_since:  # what kept it busy may have been a load onto the card
        return Decision("Checking where its models are.", jobs=(Job.SAMPLE, Job.READ_HOST))
    return None


def _room_that_failed(seen: Assessment, fault: Fault, situation: Situation) -> int:
    tried = (
        old.room
        for old in situation.moves.attempts
        if old.run == seen.container.run and old.outcome is Outcome.FAILURE and old.began > situation.pause.resumed_at
        and {model.name for model in old.models} & set(fault.models)
    )  # fmt: skip
    return max(tried, default=0)


def _wait_for_room(fault: Fault, situation: Situation, limits: Limits) -> Decision | None:
    if situation.now < (due := (fault.room_since or situation.now) + limits.move_back_after):
        why = f"Waiting until the VRAM has been free for {duration_text(limits.move_back_after)}."
        return Decision(why, Reason.BUSY, until=due)
    if situation.another_moves:
        return Decision("Another container's model is being moved, and may take the same room.", Reason.QUEUED)
    return None
