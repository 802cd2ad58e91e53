"""Asks whether a container that starts now would get the GPU, and keeps each answer for as long as it matters."""

from collections.abc import Callable, Collection
from functools import partial

from staygpu_exporter.clock import Clock
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.gpus import Driver
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import ForbiddenError, SourceError
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import HostReading, Listing
from staygpu_exporter.model.value import replace
from staygpu_watchdog.policy.decision import DRIVER_UPGRADED, Preflight
from staygpu_watchdog.remedies.restart.restarter import Restarter

_TIDY_GAP = 10


def judge_by_nvml(host: HostReading) -> Preflight:
    if host.driver_fault is Cause.DRIVER_MISMATCH:
        return Preflight(False, DRIVER_UPGRADED)
    if host.hung or host.driver_fault or host.broken_card:
        return Preflight(False, host.problem or host.broken_card or "")
    if host.gpus:
        return Preflight(True, "NVML finds the driver in order")
    return Preflight(None, f"nothing could tell ({host.problem})")


class Results:
    """The latest result of one kind of trial, for each run."""

    def __init__(self, kind: str, jobs: Jobs, clock: Clock) -> None:
        self._kind, self._jobs, self._clock = kind, jobs, clock
        self.latest: dict[RunId, Preflight] = {}
        self.running = 0
        self.mended: set[RunId] = set()  # whose result went from fail to pass

    def start(self, run: RunId, work: Callable[[], Preflight]) -> None:
        if not self._jobs.is_running((self._kind, run)):
            self.running += 1
            self._jobs.start((self._kind, run), work, partial(self._note, run))

    def keep_only(self, runs: Collection[RunId]) -> None:
        self.latest = {run: result for run, result in self.latest.items() if run in runs}
        self.mended.intersection_update(runs)

    def _note(self, run: RunId, result: Preflight | SourceError) -> None:
        self.running -= 1
        result = Preflight(False, str(result)) if isinstance(result, SourceError) else result
        before = self.latest.get(run)
        if result.passed and before and before.passed is False:
            self.mended.add(run)
        failures = 0 if result.passed else before.failures + 1 if before else 1
        self.latest[run] = replace(result, at=self._clock.now(), failures=failures)


class Preflights:
    def __init__(self, restarter: Restarter, driver: Driver, jobs: Jobs, clock: Clock, method: str) -> None:
        self._restarter, self._driver, self._jobs, self._method = restarter, driver, jobs, method
        self.starts, self.discoveries = Results("preflight", jobs, clock), Results("discovery", jobs, clock)
        self._tidied_at = 0.0

    def start(self, container: Container, host: HostReading | None, *, had_nodes: bool) -> None:
        self.starts.start(container.run, partial(self._check, container, host, had_nodes))

    def start_discovery(self, container: Container) -> None:
        self.discoveries.start(container.run, partial(self._discover, container))

    def take_mended(self, run: RunId) -> bool:
        """Whether a trial has gone from fail to pass since this was last asked."""
        was_mended = run in self.starts.mended | self.discoveries.mended
        self.starts.mended.discard(run)
        self.discoveries.mended.discard(run)
        return was_mended

    def tidy(self, listing: Listing, now: float) -> None:
        """A sidecar that was killed, or lost Docker, may have left its trial container behind."""
        if not (self.starts.running or self.discoveries.running) and now - self._tidied_at >= _TIDY_GAP:
            self._tidied_at = now
            if leftovers := [name for name in listing.names.values() if self._restarter.is_trial(name)]:
                self._jobs.start(("tidy",), partial(self._restarter.remove_trials, leftovers), lambda _: None)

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
