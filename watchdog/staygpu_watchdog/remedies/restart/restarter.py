"""What a restart needs from a runtime."""

from collections.abc import Sequence
from typing import Protocol

from staygpu_exporter.model.container import Container, Dependent, RunId
from staygpu_exporter.model.errors import SourceError
from staygpu_watchdog.policy.decision import Preflight

TRIAL_PREFIX = "staygpu-preflight-"


class NotSentError(SourceError):
    """The restart was certainly not asked for."""


class StoppedMeanwhileError(SourceError):
    """Someone else stopped the container during the restart, and it is stopped now."""


class Restarter(Protocol):
    """Subclass it to get the defaults. Calls that block may raise SourceError."""

    def restart(self, container: Container, *, is_frozen: bool = False) -> None:
        """Blocks. Raises NotSentError unless `container.run` is still running, and ForbiddenError if it may not."""

    def start(self, container: Container) -> None:
        """Blocks. For a container that a restart left stopped, where the runtime does not see to that."""
        return

    def restart_dependent(self, dependent: Dependent, server: Container, since: float) -> None:
        """Blocks. Does nothing if it has already joined the server's new run. `since` is the restart's wall time."""
        return

    def missing_need(self, container: Container) -> str | None:
        """Blocks. Something that its start needs and that is gone, as far as inspection shows."""
        return None

    def is_waiting(self, run: RunId) -> bool:
        """Whether the marker that asks the kubelet to restart this run is still in place."""
        return False

    def withdraw(self) -> None:
        """Takes back any such request."""
        return

    def try_starting(self, container: Container, *, had_nodes: bool) -> Preflight:
        """Blocks. Starts a throwaway container like this one, and opens the GPU in it."""
        return Preflight(None, "this runtime has no trial containers")

    def try_discovery(self, container: Container) -> Preflight:
        """Blocks. Starts the same server in a throwaway container, with no models, and passes if it finds a card."""
        return Preflight(None, "this runtime has no trial containers")

    def remove_trials(self, names: Sequence[str]) -> None:
        """Blocks."""
        return
