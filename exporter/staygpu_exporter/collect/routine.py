"""A job that runs again and again."""

import math
from collections.abc import Callable
from typing import Generic, TypeVar

from msgspec import Struct

from staygpu_exporter.collect.jobs import Jobs, Key
from staygpu_exporter.model.errors import SourceError

_Result = TypeVar("_Result")


class Routine(Struct, Generic[_Result]):
    jobs: Jobs
    key: Key
    work: Callable[[], _Result]
    then: Callable[[_Result | SourceError], float]  # takes a run's result, and returns the pause before the next
    least_pause: float = 0.0  # even when it is hurried
    _ended_at: float = -math.inf
    _pause: float = 0.0
    _hurried: bool = False

    def hurry(self) -> None:
        """Asks for a run that begins after this moment, as soon as may be."""
        self._hurried = True

    def tick(self) -> float:
        """Starts a run if one is due. Returns the seconds until it needs another tick."""
        if self.jobs.is_running(*self.key):
            return math.inf
        pause = min(self.least_pause, self._pause) if self._hurried else self._pause
        if (left := self._ended_at + pause - self.jobs.clock.now()) > 0:
            return left
        self._hurried = False
        self.jobs.start(self.key, self.work, self._end)
        return math.inf

    def _end(self, result: _Result | SourceError) -> None:
        self._ended_at = self.jobs.clock.now()
        self._pause = self.then(result)
