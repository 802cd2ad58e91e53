"""No API call restarts one container of a pod. So the server's liveness probe tests for a file, and this writes it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import ForbiddenError, SourceError
from staygpu_watchdog.remedies.restart.restarter import NotSentError, Restarter


class MarkerRestarter(Restarter):
    def __init__(self, marker: Path | None, is_current: Callable[[Container], bool]) -> None:
        self._marker, self._is_current = marker, is_current

    def restart(self, container: Container, *, is_frozen: bool = False) -> None:
        try:
            current = self._is_current(container)
        except SourceError as error:
            raise NotSentError(str(error)) from error
        if not (current and self._marker):
            raise NotSentError("that run has ended")
        try:
            self._marker.write_text(container.run.started)
        except OSError as error:
            raise ForbiddenError(f"{self._marker} cannot be written ({error.strerror})") from error

    def is_waiting(self, run: RunId) -> bool:
        with suppress(OSError, ValueError):
            return self._marker is not None and self._marker.read_text() == run.started
        return False

    def withdraw(self) -> None:
        with suppress(OSError):
            if self._marker:
                self._marker.unlink()
