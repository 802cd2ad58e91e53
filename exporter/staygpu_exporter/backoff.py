"""Exponential back-off."""

from msgspec import Struct


def pause_after(failures: int, first: float, longest: float) -> float:
    return min(first * 2.0 ** min(max(failures - 1, 0), 30), longest)


class Backoff(Struct):
    first: float
    longest: float
    failures: int = 0  # in a row
    due: float = 0.0  # when the next try may come

    def fail(self, now: float) -> None:
        self.failures += 1
        self.due = now + pause_after(self.failures, self.first, self.longest)

    def reset(self) -> None:
        self.failures, self.due = 0, 0.0
