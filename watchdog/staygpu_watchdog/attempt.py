"""One use of a remedy: a restart, a start, a kill of a runner, or a move of models back to the GPU.

The values of the enums are stored, and shown in /status.
"""

from enum import StrEnum
from functools import partial

from staygpu_exporter.model.change import Level, Notice
from staygpu_exporter.model.container import Dependent, RunId
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.fault import Cause, Remedy
from staygpu_exporter.model.value import Count, Seconds, Value, replace
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.model.work import ProcessId
from staygpu_exporter.text import listed

_START_HOLDS_TURN = 120


class Phase(StrEnum):
    RESTARTING = "restarting"  # written before the request, so the runtime may or may not have it
    REQUESTED = "requested"  # the runtime has answered
    STARTING = "starting"  # it stopped, and did not start again
    UNLOADING = "unloading"  # of a move back
    KILLING = "killing"
    VERIFYING = "verifying"
    RELOADING = "reloading"


class Outcome(StrEnum):
    SUCCESS = "success"
    FAILURE = "failure"
    CANCELLED = "cancelled"  # someone else got there first, or the request was never sent
    REFUSED = "refused"  # the runtime will not restart this run


class Attempt(Value, kw_only=True):
    run: RunId  # the one that lost the GPU
    state: State
    began: Seconds
    phase_at: Seconds
    phase: Phase = Phase.RESTARTING
    models: tuple[Reload, ...] = ()
    new_run: RunId | None = None
    detail: str = ""  # the runtime's last error or, once it has ended, what came of it
    outcome: Outcome | None = None
    ended: Seconds | None = None
    remedy: Remedy = Remedy.RESTART  # this and the fields below came with format 2
    cause: Cause = Cause.GPU_ACCESS_LOST
    dependents: tuple[Dependent, ...] = ()  # still to be restarted, or that could not be
    dependents_tried: bool = False
    room: Count = 0  # the VRAM that a move could count on, or that a killed runner's model needs
    cut_short: bool = False  # a restart that may have cut a request: it gave up waiting, or a client was connected
    caveat: str = ""  # what it could not put right
    process: ProcessId | None = None  # that a kill is for; since format 3
    relapsed_at: Seconds | None = None  # when its new run was seen to lose the GPU again, within --relapse-window

    @property
    def restarted(self) -> bool:
        return self.phase not in (Phase.RESTARTING, Phase.REQUESTED)

    @property
    def costs_budget(self) -> bool:
        return self.restarted or self.outcome in (None, Outcome.FAILURE)

    def enter(self, phase: Phase, now: float) -> "Attempt":
        return replace(self, phase=phase, phase_at=now)

    def end(self, outcome: Outcome, detail: str, now: float) -> "Attempt":
        models = self.models if outcome is Outcome.FAILURE else ()  # for the next attempt
        if outcome is Outcome.SUCCESS and self.dependents:
            outcome = Outcome.FAILURE
        detail = f"{detail} {self.caveat}".strip() if self.restarted else detail
        return replace(self, outcome=outcome, detail=detail, ended=now, models=models)


def describe_attempt(attempt: Attempt) -> str:
    if attempt.remedy is Remedy.MOVE_BACK:
        step = {Phase.UNLOADING: "unloading", Phase.RELOADING: "loading again"}.get(attempt.phase, "checking")
        return f"Moving {listed([model.name for model in attempt.models])} back to the GPU: {step}."
    if attempt.process:
        killing = f"Killing the runner (pid {attempt.process.pid})."
        return "Killed the runner. Reloading its model." if attempt.phase is Phase.RELOADING else killing
    done, aim = "Started" if attempt.remedy is Remedy.START else "Restarted", "has the GPU"
    return {
        Phase.STARTING: f"It has stopped, and is being started. {attempt.detail}".strip(),
        Phase.VERIFYING: f"{done}. Checking that it {'serves' if attempt.cause is Cause.SERVER_STUCK else aim}.",
        Phase.RELOADING: f"{cured(attempt)} Reloading its models.",
    }.get(attempt.phase, "Restarting it.")


def cured(attempt: Attempt) -> str:
    """By a restart or a start."""
    if attempt.remedy is Remedy.START:
        return "staygpu started it, and it has its GPU."
    return "It serves again." if attempt.cause is Cause.SERVER_STUCK else "It has the GPU again."


def holds_turn(attempt: Attempt, now: float) -> bool:
    return attempt.phase is not Phase.STARTING or now - attempt.phase_at < _START_HOLDS_TURN


class AttemptChange(Notice, kw_only=True):
    """An attempt has begun, has reached a new phase, or has ended."""

    attempt: Attempt


def change_to(attempt: Attempt, name: str) -> AttemptChange:
    change = partial(AttemptChange, container=name, attempt=attempt)
    if not attempt.outcome:
        return change(text=describe_attempt(attempt), details={"phase": attempt.phase.value})
    details = {"outcome": attempt.outcome.value, "seconds": round((attempt.ended or 0) - attempt.began, 1)}
    failed = attempt.outcome in (Outcome.FAILURE, Outcome.REFUSED)
    level: Level = "error" if failed else "warning" if attempt.caveat else "info"
    return change(text=attempt.detail, level=level, details=details)
