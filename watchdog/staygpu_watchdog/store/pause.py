"""The file through which `staygpu pause` and `resume` reach a running sidecar."""

import math
from contextlib import suppress
from pathlib import Path

from staygpu_exporter.clock import Boot, Clock, shift
from staygpu_exporter.model.value import Seconds, Value
from staygpu_exporter.storage import DamagedError, NewerFormatError, StoredFile


class Pause(Value):
    until: float = 0.0  # infinite where no end was given
    resumed_at: float = 0.0
    problem: str | None = None  # with the file, which then counts as a pause

    def holds(self, now: float) -> bool:
        return now < self.until


class _PauseFile(Value):
    until: Seconds | None  # None where no end was given
    resumed_at: Seconds
    clock: Boot | None = None  # since format 2


def _file_in(directory: Path) -> StoredFile[_PauseFile]:
    return StoredFile(directory / "pause.json", _PauseFile, format=2)


def read_pause(directory: Path, clock: Clock) -> Pause:
    """A file that cannot be read may be a pause, so it counts as one."""
    file = _file_in(directory)
    try:
        if (stored := file.read()) is None:
            return Pause()
    except (DamagedError, NewerFormatError, OSError):
        return Pause(math.inf, problem=f"{file.path} cannot be read, so restarts are paused")
    pause = Pause(math.inf if stored.until is None else stored.until, stored.resumed_at)
    pause = shift(pause, -clock.skew(stored.clock), "until", "resumed_at")
    # A reboot with a clock that is behind can leave a resume in the future, where it would turn not_cured off.
    return pause if pause.resumed_at < clock.now() + 5 else Pause(pause.until)


def write_pause(directory: Path, pause: Pause, clock: Clock) -> None:
    """Raises NewerFormatError, and leaves the file, if a newer release wrote it."""
    file = _file_in(directory)
    with suppress(DamagedError, OSError):
        file.read()
    pause = shift(pause, clock.skew(), "until", "resumed_at")
    file.write(_PauseFile(None if pause.until == math.inf else pause.until, pause.resumed_at, clock.boot()))
