"""What has been tried under one container name. No I/O."""

import math
from itertools import takewhile

from staygpu_exporter.clock import shift
from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.counts import Histogram
from staygpu_exporter.model.value import Count, Seconds, Value, replace
from staygpu_watchdog.attempt import Attempt, Outcome

LARGEST_BUDGET = 50
DURATION_BOUNDS = (2.5, 5, 10, 20, 40, 80, 160, 320, 640)
_MOST_ATTEMPTS = LARGEST_BUDGET + 10


class JournalEntry(Value, kw_only=True):
    attempts: tuple[Attempt, ...] = ()  # oldest first; only the last can be open
    restarts: Count = 0
    successes: Count = 0
    failures: Count = 0
    durations: Histogram = Histogram.empty(DURATION_BOUNDS)
    forgiven_at: Seconds = 0.0  # earlier failures no longer count as "in a row"

    @property
    def open(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts and not self.attempts[-1].outcome else None

    @property
    def outcomes(self) -> dict[Outcome, int]:
        return {Outcome.SUCCESS: self.successes, Outcome.FAILURE: self.failures}

    @property
    def last_restart_at(self) -> float | None:
        return max((attempt.began for attempt in self.attempts if attempt.restarted), default=None)

    @property
    def made(self) -> list[float]:
        """When each attempt that counts against the budget began."""
        return [old.began for old in self.attempts if old.costs_budget]

    def failures_in_a_row(self, resumed_at: float = 0.0) -> int:
        count = 0
        for attempt in reversed(self.attempts):
            if attempt.outcome is Outcome.SUCCESS or attempt.began < max(self.forgiven_at, resumed_at):
                break
            count += attempt.outcome is Outcome.FAILURE
        return count

    def relapses_in_a_row(self, resumed_at: float = 0.0) -> list[float]:
        """When each was seen, the latest first."""
        restarts = (old for old in reversed(self.attempts) if old.restarted)
        return list(takewhile(lambda at: at > resumed_at, (old.relapsed_at or -math.inf for old in restarts)))

    def with_a_relapse(self, run: RunId, now: float) -> "JournalEntry":
        """Marks the successful restart that began that run, if there is one."""
        began_it = [old for old in self.attempts if old.new_run == run and old.outcome is Outcome.SUCCESS]
        marked = (replace(old, relapsed_at=old.relapsed_at or now) if old in began_it else old for old in self.attempts)
        return replace(self, attempts=tuple(marked))

    def plus(self, attempt: Attempt) -> "JournalEntry":
        """`attempt` takes the place of the open one, if there is one."""
        before = self.open
        attempts = [*(self.attempts[:-1] if before else self.attempts), attempt]
        if len(attempts) > _MOST_ATTEMPTS:
            # Drop cancelled attempts first, or many of them would push out those that count against the budget.
            attempts.remove(next((old for old in attempts[:-5] if not old.costs_budget), attempts[0]))
        cured_in = [attempt.ended - attempt.began] if attempt.ended and attempt.outcome is Outcome.SUCCESS else []
        return replace(
            self,
            attempts=tuple(attempts),
            restarts=self.restarts + (attempt.restarted and not (before and before.restarted)),
            successes=self.successes + (attempt.outcome is Outcome.SUCCESS),
            failures=self.failures + (attempt.outcome is Outcome.FAILURE),
            durations=self.durations.plus(cured_in),
        )

    def shifted(self, seconds: float) -> "JournalEntry":
        """The same history on another clock."""
        attempts = (shift(old, seconds, "began", "phase_at", "ended", "relapsed_at") for old in self.attempts)
        return shift(replace(self, attempts=tuple(attempts)), seconds, "forgiven_at")
