"""Whether the owner lets staygpu act on a container at all. Every remedy asks this first."""

from staygpu_exporter.model.container import Container
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.text import plain
from staygpu_watchdog.policy.decision import Decision, Limits, Reason, Situation


def forbidden(container: Container, situation: Situation, limits: Limits) -> Decision | None:
    pause = situation.pause
    if container.doubtful_label:
        return Decision(f"Its label staygpu.watch is '{container.doubtful_label}'.", Reason.OBSERVE_MODE)
    if container.mode not in (None, "restart"):
        return Decision(f"Its label staygpu.mode is '{plain(container.mode, 40)}'.", Reason.OBSERVE_MODE)
    if (container.mode or limits.mode) != "restart":
        return Decision("staygpu runs in observe mode, where it changes nothing.", Reason.OBSERVE_MODE)
    if pause.holds(situation.now):
        end = "" if pause.until == float("inf") else f" until {situation.time_text(pause.until)}"
        return Decision(f"{pause.problem or 'staygpu is paused'}{end}. `staygpu resume` ends that.", Reason.PAUSED)
    return None


def needs_the_label(seen: Assessment) -> Decision | None:
    """For a restart, a start and a kill."""
    container = seen.container
    if container.only_by_watch_all:
        why = "It is watched only through --watch all"
    elif container.engine.api is None:
        why = "staygpu cannot ask it what it is doing"
    elif container.engine.restarts_only_by_label:
        why = f"It runs {container.engine.name}"
    elif not seen.comes_back_serving:
        why = "Neither its command nor its log shows that it starts the server"
    else:
        return None
    told = f"{why}, so it is restarted only if it has the label staygpu.mode=restart."
    return Decision(told, Reason.OBSERVE_MODE) if container.mode is None else None
