"""Asks whether a container that starts now would get the GPU, and keeps each answer for as long as it matters."""

from collections.abc import Collection
from functools import partial

from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.gpus import Driver
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import ForbiddenError, SourceError
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import HostReading, Listing
from staygpu_exporter.model.value import replace
from staygpu_watchdog.policy.decision import DRIVER_UPGRADED, Preflight
from staygpu_watchdog.remedies.restart.restarter import TRIAL_PREFIX, Restarter

_TIDY_GAP = 10


def judge_by_nvml(host: HostReading) -> Preflight:
    if host.driver_fault is Cause.DRIVER_MISMATCH:
        return Preflight(False, DRIVER_UPGRADED)
    if host.hung or host.driver_fault or host.broken_card:
        return Preflight(False, host.problem or host.broken_card or "")
    if host.gpus:
        return Preflight(True, "NVML finds the driver in order")
    return Preflight(None, f"nothing could tell ({host.problem})")


class Preflights:
    def __init__(self, restarter: Restarter, driver: Driver, jobs: Jobs, method: str) -> None:
        self._restarter, self._driver, self._jobs, self._method = restarter, driver, jobs, method
        self.starts: dict[RunId, Preflight] = {}  # the latest result of each run, like the next
        self.discoveries: dict[RunId, Preflight] = {}
        self.mended: set[RunId] = set()  # whose result went from fail to pass; for the watchdog to take
        self._tidied_at = 0.0

    def start(self, container: Container, host: HostReading | None, *, had_nodes: bool) -> None:
        work = partial(self._check, container, host, had_nodes)
        self._jobs.start(("trial", "start", container.run), work, partial(self._note, self.starts, container.run))

    def start_discovery(self, container: Container) -> None:
        note = partial(self._note, self.discoveries, container.run)
        self._jobs.start(("trial", "discovery", container.run), partial(self._discover, container), note)

    def keep_only(self, starts: Collection[RunId], discoveries: Collection[RunId]) -> None:
        for results, runs in ((self.starts, starts), (self.discoveries, discoveries)):
            for run in results.keys() - runs:
                del results[run]

    def tidy(self, listing: Listing, now: float) -> None:
        """A sidecar that was killed, or lost Docker, may have left its trial container behind."""
        if not self._jobs.is_running("trial") and now - self._tidied_at >= _TIDY_GAP:
            self._tidied_at = now
            if leftovers := [name for name in listing.names.values() if name.startswith(TRIAL_PREFIX)]:
                self._jobs.start(("tidy",), partial(self._restarter.remove_trials, leftovers), lambda _: None)

    def _note(self, results: dict[RunId, Preflight], run: RunId, result: Preflight | SourceError) -> None:
        result, before = Preflight(False, str(result)) if isinstance(result, SourceError) else result, results.get(run)
        if result.passed and before and before.passed is False:
            self.mended.add(run)
        failures = 0 if result.passed else before.failures + 1 if before else 1
        results[run] = replace(result, at=self._jobs.clock.now(), failures=failures)

    def _discover(self, container: Container) -> Preflight:
        if self._method == "nvml":
            return Preflight(None, "--preflight is `nvml`")
        return self._restarter.try_discovery(container)

    def _check(self, container: Container, host: HostReading | None, had_nodes: bool) -> Preflight:
        if missing := self._restarter.missing_need(container):
            return Preflight(False, missing)
        if self._method != "nvml":
            try:
                trial = self._restarter.try_starting(container, had_nodes=had_nodes)
            except ForbiddenError as error:
                trial = Preflight(None, str(error))
            if trial.passed is not None:
                return trial
            if self._method == "container":
                return Preflight(False, f"{trial.detail}, and --preflight is `container`")
        return judge_by_nvml(host if host and host.hung else self._driver.read_anew())
