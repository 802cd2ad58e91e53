"""Detects a server that ended unasked, a start that failed, and a process that the kernel killed."""

from collections.abc import Iterator

from staygpu_exporter.assess.view import View
from staygpu_exporter.model.container import Container, Exit
from staygpu_exporter.model.fault import Advice, Cause, Fault, Remedy
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import Placement, State
from staygpu_exporter.model.work import Role
from staygpu_exporter.text import size_text, time_text

_CRASHES, _CRASH_WINDOW = 3, 600
_STAYS_DOWN_AFTER = 10
_KILL_MATTERS_FOR = 900
_SAME_MOMENT = 30
_KILLED = 128 + 9
_SIGNALS = {4: "SIGILL", 6: "SIGABRT", 7: "SIGBUS", 9: "SIGKILL", 11: "SIGSEGV"}


def failed_to_start(view: View) -> Iterator[Fault]:
    if error := view.observed.container.start_error:
        detail = f"Docker says: {error}."
        yield Fault(cause=Cause.START_FAILED, detail=detail, remedy=Remedy.START, proof=error, state=State.DOWN)


def exited(view: View) -> Iterator[Fault]:
    container, exits = view.observed.container, view.exits
    if not (last := exits.latest) or container.start_error or container.stop_asked_at > last.at:
        return
    if (resumed_at := view.observed.watchdog.resumed_at) > exits.seen_at[last]:
        return
    recent = sum(at > max(view.now - _CRASH_WINDOW, resumed_at) for at in exits.seen_at.values())
    is_down = container.stopped_at is not None and last.at >= container.started_at
    if exits.unread and not exits.last_lines:
        return
    if recent < _CRASHES and not (is_down and view.now - exits.seen_at[last] >= _STAYS_DOWN_AFTER):
        return
    code = _code_text(last)
    detail = f"It keeps ending, last with {code}." if recent >= _CRASHES else f"It ended with {code}, and stays down."
    fault = Fault(cause=Cause.SERVER_EXITED, detail=detail, proof=f"the runtime reports {code}")
    logged, line = (exits.last_lines.fault, exits.last_lines.line) if exits.last_lines else (None, "")
    if abs(container.oom_killed_at - last.at) < _SAME_MOMENT:
        yield replace(fault, particular=Advice.NONE)
    elif logged and logged.cause is not Cause.RUNNER_CRASH:
        detail += f" Its last lines show why. {logged.what_happened}"
        yield replace(fault, detail=detail, evidence=logged.evidence, because=logged)
    else:
        # The line may hold a prompt or a secret, so it is only evidence, which is neither sent nor stored.
        yield replace(fault, evidence="" if last.code == _KILLED else line or (logged.evidence if logged else ""))


def describe_removed(container: Container) -> str:
    last = container.exits[-1]
    return (
        f"{container.name} ended with {_code_text(last)} at {time_text(last.at)}. Docker removed it and its log, "
        "because of --rm. If a systemd unit starts it, read that unit's journal."
    )


def _code_text(end: Exit) -> str:
    signal = _SIGNALS.get(end.code - 128)
    return f"exit code {end.code}{f' ({signal})' if signal else ''}"


def ended_in_its_container(view: View) -> Iterator[Fault]:
    """A wrapper can keep the container running without its server."""
    observed, work = view.observed, view.observed.work
    has_an_orphan = any(part.process.role is Role.ORPHAN for part in work.parts.values())
    has_left = work.server_left_at and work.at - work.server_left_at >= _STAYS_DOWN_AFTER
    if observed.starts_its_server and not work.server and (has_left or has_an_orphan) and observed.served.problem:
        yield Fault(
            cause=Cause.SERVER_EXITED,
            detail="Its process is gone, though the container still runs.",
            particular=Advice.SERVER_PROCESS_ENDED,
            worth_a_restart=True,
            proof="no process of the server is left, and its API does not answer",
        )


def out_of_ram(view: View) -> Iterator[Fault]:
    """It lasts until a model has loaded since, or for 15 minutes."""
    observed, container, killed_at = view.observed, view.observed.container, view.observed.oom_killed_at
    is_down_for_it = abs((container.stopped_at or 0) - container.oom_killed_at) < _SAME_MOMENT
    loaded = (model for model in view.models if model.placement is not Placement.UNKNOWN and not model.runner_has_ended)
    if killed_at <= observed.watchdog.resumed_at or container.stop_asked_at > container.oom_killed_at:
        return
    if (view.now - killed_at > _KILL_MATTERS_FOR and not is_down_for_it) or any(m.began_at > killed_at for m in loaded):
        return
    limit, model = container.memory_limit, observed.model_at_the_kill
    detail = f"The kernel killed a process of this container{f' while it ran {model}' if model else ''}."
    detail += f" The container's memory limit is {size_text(limit)}." if limit else ""
    cure = Advice.MEMORY_LIMIT if limit else None
    yield Fault(
        cause=Cause.HOST_MEMORY_EXHAUSTED, detail=detail, particular=cure, proof="the runtime reports an OOM kill"
    )


def is_from_a_known_kill(fault: Fault, logged_at: float, view: View) -> bool:
    """A runner that the kernel or staygpu has killed is logged as a crash."""
    kills = (view.observed.oom_killed_at, view.observed.watchdog.killed_at)
    return fault.cause is Cause.RUNNER_CRASH and any(abs(logged_at - at) < _SAME_MOMENT for at in kills)
