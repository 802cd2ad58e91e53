"""What the policy is told, and what it answers."""

from enum import StrEnum

from staygpu_exporter.backoff import pause_after
from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.value import Value
from staygpu_exporter.text import time_text
from staygpu_watchdog.guarding import Guarding
from staygpu_watchdog.store.journal_entry import JournalEntry
from staygpu_watchdog.store.pause import Pause

DRIVER_UPGRADED = "the driver was upgraded: reboot, and do not restart the container"
_LONGEST_TRIAL_PAUSE = 900


class Reason(StrEnum):
    """Why a needed remedy waits. The values are public."""

    OBSERVE_MODE = "observe_mode"
    PAUSED = "paused"
    UNCONFIRMED = "unconfirmed"
    BUSY = "busy"
    QUEUED = "queued"
    BACKOFF = "backoff"
    BUDGET = "budget"
    NOT_CURED = "not_cured"
    PREFLIGHT_FAILED = "preflight_failed"
    NOT_RESTARTABLE = "not_restartable"
    JOURNAL_FAILED = "journal_failed"


OWNER_HOLDS = (Reason.OBSERVE_MODE, Reason.PAUSED)
ROUTINE_WAITS = (None, Reason.BUSY, Reason.QUEUED)  # they end by themselves, and soon


class Limits(Value, kw_only=True):
    mode: str = "restart"
    trust_log: bool = False
    drain_timeout: float = 120.0
    at_risk_quiet: float = 600.0
    max_restarts: int = 3
    restart_window: float = 3600.0
    restart_backoff: float = 60.0
    relapse_window: float = 120.0
    move_back_after: float = 300.0
    moves_an_hour: int = 6
    kills_an_hour: int = 6


class Preflight(Value):
    """Whether a container that starts now would get the GPU."""

    passed: bool | None  # None where nothing can tell
    detail: str
    at: float = 0.0  # when it ended
    failures: int = 0  # in a row, this one included

    def is_due_again(self, first_pause: float, situation: "Situation") -> bool:
        """Each makes a trial container, so the pause doubles with each failure. `staygpu resume` ends it."""
        due = self.at + pause_after(self.failures, first_pause, _LONGEST_TRIAL_PAUSE)
        return situation.now >= due or self.at < situation.pause.resumed_at


class Situation(Value, kw_only=True):
    """Everything beyond the container's own assessment."""

    now: float
    skew: float = 0.0
    restarts: JournalEntry = JournalEntry()
    moves: JournalEntry = JournalEntry()
    kills: JournalEntry = JournalEntry()
    starts: JournalEntry = JournalEntry()
    guarding: Guarding = Guarding()
    pause: Pause = Pause()
    journal_problem: str | None = None
    preflight: Preflight | None = None
    discovery: Preflight | None = None  # whether a trial of the same server finds a card
    draining_for: float = 0.0
    another_moves: bool = False  # another container's move is open, or ended after the cards were last read
    turn_of: str | None = None  # another container's name

    def time_text(self, at: float) -> str:
        return time_text(at + self.skew)

    def wait(self, why: str, reason: Reason, due: float) -> "Decision | None":
        """None once it is due."""
        if self.now >= due:
            return None
        return Decision(f"{why} The next may come at {self.time_text(due)}.", reason, until=due)

    def preflight_every(self, seconds: float) -> tuple[Job, ...]:
        return (Job.PREFLIGHT,) if self.preflight is None or self.preflight.is_due_again(seconds, self) else ()

    def unwritten(self, remedy: str) -> "Decision | None":
        why = f"No {remedy} is made that cannot be written down: {self.journal_problem}."
        return Decision(why, Reason.JOURNAL_FAILED) if self.journal_problem else None


class Decision(Value):
    why: str
    held: Reason | None = None
    jobs: tuple[Job, ...] = ()
    takes_turn: bool = False
    remedy: Remedy | None = None  # the one that it is about
    until: float | None = None  # when the wait ends at the latest, if nothing changes
    hazard: str | None = None  # why nobody should be advised to restart the container
