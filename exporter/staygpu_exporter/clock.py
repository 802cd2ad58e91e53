"""The loop's only source of time, so that a test can hand it another.

Every wait, window and age is in loop time, which counts from long before the boot and cannot be set. So 0 means never.
Wall time is for showing and storing, and is loop time plus the skew.
"""

import time
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

from staygpu_exporter.model.value import Seconds, Value, replace

BOOTED_AT = 4e9  # in loop time
_LEAST_JUMP = 0.1
_Value = TypeVar("_Value", bound=Value)


class Boot(Value):
    """Stored beside wall times, so that they can be read back right after the clock has been set."""

    boot: str  # the kernel's id of this boot
    booted_at: Seconds  # by the wall clock


class Clock:
    _skew = 0.0

    def now(self) -> float:
        return BOOTED_AT + time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))

    def wall(self) -> float:
        return time.time()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def boot(self) -> Boot:
        if abs((skew := self.wall() - self.now()) - self._skew) > _LEAST_JUMP:  # so that shown times do not jitter
            self._skew = round(skew, 3)
        return Boot(_boot_id(), BOOTED_AT + self._skew)

    def skew(self, stored: Boot | None = None) -> float:
        """The present one or, if they are of this boot, that with which some times were stored."""
        boot = self.boot()
        return (stored if stored and boot.boot and stored.boot == boot.boot else boot).booted_at - BOOTED_AT


def shift(value: _Value, seconds: float, *fields: str) -> _Value:
    """With those of its times on another clock. Never stays never."""
    return replace(value, **{name: at + seconds for name in fields if (at := getattr(value, name))})


@cache
def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
