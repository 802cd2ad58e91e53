"""Tells a clock that was set from time that has passed, so that setting it neither refills nor freezes a budget."""

import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_LEAST_JUMP = 2.0


@dataclass(frozen=True)
class Clock:
    boot: str
    booted_at: float  # as the wall clock now has it

    def jump_since(self, earlier: "Clock") -> float:
        """Across a reboot there is no telling."""
        jump = self.booted_at - earlier.booted_at
        return jump if self.boot and self.boot == earlier.boot and abs(jump) > _LEAST_JUMP else 0.0


def read_clock() -> Clock:
    return Clock(_boot_id(), time.time() - time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)))


@cache
def _boot_id() -> str:
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return ""
