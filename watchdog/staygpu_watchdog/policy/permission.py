"""Whether the owner lets staygpu act on a container at all. Every remedy asks this first."""

from staygpu_exporter.model.container import Container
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


def needs_the_label(container: Container) -> Decision | None:
    """For a restart only."""
    if not container.restarts_only_by_label or container.mode is not None:
        return None
    only_watched, has_no_api = "It is watched only through --watch all", "staygpu cannot ask it what it is doing"
    why = only_watched if container.only_by_watch_all else has_no_api
    return Decision(f"{why}, so it is restarted only if it has the label staygpu.mode=restart.", Reason.OBSERVE_MODE)
