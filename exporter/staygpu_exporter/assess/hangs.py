"""Detects a process that is stuck and a runner that has leaked, and names the signs that are short of a proof.

A hang is proven by three things at once, for --stuck-after: work was pending, the process has done none, and every
check of it has failed. One that waits for the CPU or for the disk is working, however slowly.
"""

from collections.abc import Iterator

from staygpu_exporter.assess.view import View
from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.snapshot import Model, Stall
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.model.work import Response, Role
from staygpu_exporter.observe.traffic import LONG_WAIT
from staygpu_exporter.observe.work import Part
from staygpu_exporter.text import duration_text, size_text

_LEAST_WAIT = 300  # one step of a request can keep only the CPU busy, or only the card
_IDLE_CONNECTION_LASTS = 100  # Ollama closes one to its runner after 90 seconds
_SYMPTOMS = {
    Response.STOPPED: "is stopped by a signal",
    Response.SILENT: "uses no CPU and does not answer",
    Response.OCCUPIED: "spins without using the GPU, and does not answer",
}


def stuck(view: View) -> Iterator[Fault]:
    work, patience = view.observed.work, view.observed.settings.stuck_after
    for part in sorted(work.parts.values(), key=lambda part: part.process.role is not Role.SERVER):
        may_wait_for_its_card = part.response is Response.SILENT and work.card_loaded_at > part.blocked_since
        least = max(patience, _LEAST_WAIT) if part.response is Response.OCCUPIED or may_wait_for_its_card else patience
        is_the_server, models = part.process.role is Role.SERVER, _models_of(part, view)
        if is_the_server and part.response is Response.STOPPED and not view.observed.served.failures:
            continue  # another process of the same program answers
        if (since := _hung_since(part, view)) and part.responded_at - since >= least:
            proof = f"{_name_of(part, view)} {_SYMPTOMS[part.response or Response.SILENT]}"
            yield Fault(
                cause=Cause.SERVER_STUCK,
                detail=f"For {duration_text(least)} or more, a request has waited while {proof}.",
                remedy=Remedy.RESTART if is_the_server else Remedy.KILL_RUNNER,
                models=tuple(model.name for model in (view.models if is_the_server else models)),
                process=part.process.id,
                since=since,
                stops_everything=all(
                    each is part or (is_the_server and each.computed_at < since) for each in _runners(view)
                ),
                proof=proof,
            )
            return


def stuck_by_its_own_counters(view: View) -> Iterator[Fault]:
    """Its workers must be idle too, since a first request can compile kernels for minutes.

    A client must be waiting, since vLLM can go on counting a request that was aborted.
    """
    observed, work, patience = view.observed, view.observed.work, view.observed.settings.stuck_after
    since = max(observed.traffic.progressed_at, work.workers_computed_at, work.card_loaded_at)
    is_awaited = observed.traffic.tally and any(work.checked_at - by >= patience for _, by in work.senders.values())
    if patience and is_awaited and work.server and min(observed.served.at, work.at) - since >= patience:
        proof = "its own counters stand still, and neither its workers nor its card do anything"
        yield Fault(
            cause=Cause.SERVER_STUCK,
            detail=f"For {duration_text(patience)} or more, a request has waited while {proof}.",
            remedy=Remedy.RESTART,
            models=tuple(model.name for model in view.models),
            since=max(since, min(by for _, by in work.senders.values())),
            stops_everything=True,
            proof=proof,
        )


def leaked(view: View) -> Iterator[Fault]:
    observed, patience = view.observed, view.observed.settings.stuck_after
    for part in (part for part in observed.work.parts.values() if part.process.role is Role.ORPHAN):
        process = part.process
        # A new server may list the same model, with a runner of its own.
        is_claimed = observed.served.is_current(view.now) and any(
            model.key == process.model and not any(each.process.model == model.key for each in _runners(view))
            for model in view.models
        )
        is_in_use = process.port in observed.work.sockets.ports_in_use and observed.work.connections
        if patience and observed.work.at - part.computed_at >= patience and not (is_claimed or is_in_use):
            holds = f"holds {size_text(process.vram)} of VRAM" if process.vram else "holds its model in memory"
            yield Fault(
                cause=Cause.RUNNER_LEAKED,
                detail=f"Process {process.id.pid} still {holds}.",
                remedy=Remedy.KILL_RUNNER,
                process=process.id,
                proof=f"its server has ended, and it has been idle for {duration_text(patience)}",
            )


def stall_of(view: View) -> Stall | None:
    patience = view.observed.settings.stuck_after
    since, text = next(_signs(view), (0, "")) if patience else (0, "")
    return Stall(text, is_overdue=view.now - since >= patience) if text else None


def suspicions(view: View, stall: Stall | None) -> Iterator[Cause]:
    work = view.observed.work
    if stall or (work.parts and not work.checked_at and view.observed.settings.stuck_after):
        yield Cause.SERVER_STUCK
    if any(part.process.role is Role.ORPHAN for part in work.parts.values()):
        yield Cause.RUNNER_LEAKED


def _signs(view: View) -> Iterator[tuple[float, str]]:
    observed, work, served, now = view.observed, view.observed.work, view.observed.served, view.now
    patience = observed.settings.stuck_after
    for part in work.parts.values():
        if since := _hung_since(part, view):
            symptom = _SYMPTOMS[part.response or Response.SILENT]
            yield since, f"A request is waiting while {_name_of(part, view)} {symptom}."
    for part in work.parts.values():
        if part.process.is_stopped and part.process.role is not Role.ORPHAN:
            yield now, f"No request can be answered while {_name_of(part, view)} {_SYMPTOMS[Response.STOPPED]}."
    still_since = observed.traffic.progressed_at
    is_silent_work = max(work.card_loaded_at, work.workers_computed_at) > served.at - 2 * observed.settings.interval
    is_awaited = observed.traffic.tally and work.sockets.clients
    if is_awaited and served.at - still_since > (patience if is_silent_work else 0):
        yield still_since, "A request is open, but the server's own counters stand still."
    if served.unanswered_since and served.problem:
        yield served.unanswered_since, "The server accepts connections, but does not answer."
    answered_at = now if observed.log_problem(now) else observed.traffic.last_request_at
    for each in served.models.values() if not work.is_in_view and served.is_current(now) else ():
        if each.expires_at and served.at - max(each.expires_at, each.moved[1], answered_at) >= patience:
            yield now - patience, f"A request has kept {each.served.name} loaded long past its keep-alive."
    if work.sockets.has_a_slow_reader or observed.is_loading(now):
        return
    for part in _runners(view):
        has_a_request = work.sockets.clients and part.process.port in work.sockets.ports_in_use
        since = max(_worked_at(part, view), observed.traffic.last_request_at)
        if has_a_request and work.checked_at - since >= max(patience, _IDLE_CONNECTION_LASTS):
            yield since, f"A request is open, but {_name_of(part, view)} makes no progress on it."
    yield from _lost_slots(view)
    if since := _held_since(view):
        yield since, "A client has sent a request, and the server neither answers it nor works on it."


def _lost_slots(view: View) -> Iterator[tuple[float, str]]:
    """Ollama may never free the slot of a client that hangs up in mid-stream. Its runner is then well, and idle."""
    work, traffic, served = view.observed.work, view.observed.traffic, view.observed.served
    excused_at = max(work.held_up_at, work.card_loaded_at)
    # Ollama's timers stand still during a suspend, so an expiry from before a gap may pass with no request open.
    expiries = {name: each.expires_at for name, each in served.models.items() if each.moved[0] >= work.gap_at}
    for part in _runners(view) if work.sockets.clients and served.is_current(view.now) else ():
        for model in _models_of(part, view):
            since = max(expiries.get(model.name) or view.now, part.computed_at, excused_at)
            if min(served.at, work.checked_at) - since >= LONG_WAIT:
                yield since, f"A request keeps {model.name} loaded past its keep-alive, but its runner does nothing."
    if work.parts and max(work.runners_worked_at, excused_at) + LONG_WAIT <= traffic.gave_up_at < work.at:
        yield traffic.gave_up_at, "A client gave up waiting for a free slot while no runner worked, and none has since."


def _held_since(view: View) -> float | None:
    """Access lines tell a request that waits from a connection that is only kept open."""
    observed, work = view.observed, view.observed.work
    can_tell = observed.log.has_access_lines and not (observed.log_problem(view.now) or work.sockets.has_upstream)
    answered_at = max(observed.traffic.answered_up_to, observed.log.gap_at, work.gap_at)
    waiting = [by for after, by in work.senders.values() if after > answered_at]
    if not (can_tell and waiting and work.server and observed.container.own_network):
        return None
    since = max(min(waiting), *(part.computed_at for part in work.parts.values()))
    return since if work.checked_at - since >= observed.settings.stuck_after else None


def _hung_since(part: Part, view: View) -> float | None:
    if part.response is not Response.OCCUPIED:
        return part.blocked_since or None
    worked_at = _worked_at(part, view)
    is_spinning = worked_at < part.responded_at and worked_at < part.computed_at
    return max(part.failing_since, worked_at) if part.failing_since and is_spinning else None


def _worked_at(part: Part, view: View) -> float:
    """With some layers on the CPU, the card may rest for long."""
    models = _models_of(part, view)
    is_on_the_gpu = models and all(each.placement is Placement.GPU and not each.split_requested for each in models)
    return view.observed.work.worked_at(part) if is_on_the_gpu else part.computed_at


def _runners(view: View) -> Iterator[Part]:
    return (part for part in view.observed.work.parts.values() if part.process.role is Role.RUNNER)


def _models_of(part: Part, view: View) -> list[Model]:
    return [model for model in view.models if model.runner_pid == part.process.id.pid]


def _name_of(part: Part, view: View) -> str:
    models = _models_of(part, view) if part.process.role is Role.RUNNER else None
    name = "the server's process" if models is None else f"the runner of {models[0].name if models else 'a model'}"
    return f"{name} (pid {part.process.id.pid})"
