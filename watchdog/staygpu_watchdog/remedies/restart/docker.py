"""Restarts through Docker's API."""

import json
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from staygpu_exporter.model.container import Container, Dependent
from staygpu_exporter.model.errors import ForbiddenError, NotFoundError, SourceError
from staygpu_exporter.runtimes.docker.answers import Details, Event
from staygpu_exporter.runtimes.docker.api import DockerApi, container_path
from staygpu_exporter.runtimes.docker.container import why_unrestartable
from staygpu_exporter.runtimes.docker.runtime import DockerRuntime
from staygpu_exporter.runtimes.docker.selection import PREFLIGHT_LABEL
from staygpu_exporter.text import stamp_seconds
from staygpu_watchdog.policy.decision import Preflight
from staygpu_watchdog.remedies.restart import trial
from staygpu_watchdog.remedies.restart.needs import missing_needs
from staygpu_watchdog.remedies.restart.restarter import NotSentError, Restarter, StoppedMeanwhileError

_EVENTS_SETTLE = 1.0
_SIGKILL = "9"


def _least_patience(details: Details) -> dict[str, int] | None:
    """After a restart with no time to stop, Docker 20.10 often leaves a container in which every exec fails."""
    return {"t": 2} if details.config.stop_timeout == 0 else None


class DockerRestarter(Restarter):
    def __init__(self, api: DockerApi, runtime: DockerRuntime) -> None:
        self._api, self._runtime = api, runtime

    def restart(self, container: Container, *, is_frozen: bool = False) -> None:
        """One call, which Docker finishes even if the sidecar dies. It overrides a `docker stop`, so we redo that."""
        details, asked_at = self._still_restartable(container), time.time()
        timeout = container.stops_within + trial.START_TIMEOUT
        patience = {"t": 1} if is_frozen else _least_patience(details)  # a frozen one will not heed its stop signal
        try:
            self._api.call("POST", container_path(container.name, "restart"), patience, timeout=timeout)
        finally:
            # Its owner may have created another container under that name meanwhile.
            if self._someone_else_stopped(details, asked_at) and self._api.inspect(container.name).id == details.id:
                with suppress(ForbiddenError):  # behind a proxy that allows no stop, it stays up
                    self._api.call("POST", container_path(container.name, "stop"), timeout=timeout)
                    raise StoppedMeanwhileError

    def _still_restartable(self, container: Container) -> Details:
        try:
            details = self._api.inspect(container.name)
        except SourceError as error:
            raise NotSentError(str(error)) from error
        # Docker would also start a container that someone has just stopped.
        state = details.state
        if details.run != container.run or not state.running or state.paused or state.restarting:
            raise NotSentError("that run has ended")
        if self._runtime.endings.is_being_stopped(container):
            raise NotSentError("someone is stopping it")
        if why := why_unrestartable(details):
            raise NotSentError(why)
        return details

    def _someone_else_stopped(self, details: Details, asked_at: float) -> bool:
        """Each stop sends the stop signal once. SIGKILL shows nothing, since our own stop may end with it."""
        with suppress(SourceError):
            kills = takewhile(lambda event: event.action == "kill", self._events_of(details, asked_at))
            signals = [kill.actor.attributes.get("signal") for kill in kills]
            if signals and signals[0] != _SIGKILL and signals.count(signals[0]) > 1:
                time.sleep(_EVENTS_SETTLE)  # a `docker restart` signals too, and shows as one only when it has ended
                actions = Counter(event.action for event in self._events_of(details, asked_at))
                return actions["restart"] < 2 and actions["start"] < 2
        return False

    def _events_of(self, details: Details, since: float) -> list[Event]:
        filters = json.dumps({"container": [details.id], "event": ["kill", "die", "start", "restart"]})
        query = {"filters": filters, "since": f"{since:.9f}", "until": f"{time.time():.9f}"}
        return list(filter(None, self._api.events(query)))

    def start(self, container: Container) -> None:
        if self._api.inspect(container.name).run == container.run:
            self._api.call("POST", container_path(container.name, "start"), timeout=trial.START_TIMEOUT)

    def restart_dependent(self, dependent: Dependent, server: Container, since: float) -> None:
        details = self._api.inspect(dependent.name)
        has_joined = (stamp_seconds(details.state.started_at) or 0) > server.started_at
        # One that shared the server's PID namespace died with it. One that stopped at any other time stays stopped.
        died_with_it = since <= (stamp_seconds(details.state.finished_at) or 0) <= server.started_at + _EVENTS_SETTLE
        if not (has_joined or details.state.paused) and (details.state.running or died_with_it):
            path = container_path(dependent.name, "restart")
            self._api.call("POST", path, _least_patience(details), timeout=2 * trial.START_TIMEOUT)

    def missing_need(self, container: Container) -> str | None:
        return next(missing_needs(self._api, self._api.inspect(container.name)), None)

    def try_starting(self, container: Container, *, had_nodes: bool) -> Preflight:
        return trial.try_starting(self._api, self._api.inspect(container.name), had_nodes=had_nodes)

    def try_discovery(self, container: Container) -> Preflight:
        return trial.try_discovery(self._api, self._api.inspect(container.name), container.engine)

    def remove_trials(self, names: Sequence[str]) -> None:
        for name in names:
            with suppress(NotFoundError):
                details = self._api.inspect(name)
                # One that runs may be another sidecar's, and ends by itself.
                if PREFLIGHT_LABEL in details.config.labels and not details.state.running:
                    trial.remove_trial(self._api, name)
