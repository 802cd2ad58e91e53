"""Limits on how often a remedy is applied. `made` has the time of each earlier one, oldest first. Pure."""

from collections.abc import Sequence

from staygpu_exporter.backoff import pause_after
from staygpu_exporter.text import duration_text
from staygpu_watchdog.policy.decision import Decision, Limits, Reason, Situation


def over_budget(made: Sequence[float], most: int, window: float, what: str, situation: Situation) -> Decision | None:
    spent = [at for at in made if situation.now - at < window]
    if len(spent) < most:
        return None
    why = f"Its budget of {most} {what} in {duration_text(window)} is spent."
    return situation.wait(why, Reason.BUDGET, spent[-most] + window) if most else Decision(why, Reason.BUDGET)


def restart_backoff(
    made: Sequence[float], limits: Limits, situation: Situation, least_due: float = 0
) -> Decision | None:
    spent = [at for at in made if situation.now - at < limits.restart_window]
    due = spent[-1] + pause_after(len(spent), limits.restart_backoff, limits.restart_window) if spent else 0
    return situation.wait("staygpu tried that only a moment ago.", Reason.BACKOFF, max(due, least_due))
