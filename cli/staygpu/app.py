"""Joins the parts, and runs the one loop that owns all state: sources -> monitor -> watchdog -> what HTTP shows."""

import gc
import signal
import time
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path

import structlog

from staygpu import VERSION
from staygpu.backends import Backends
from staygpu.notify.heartbeat import Heartbeat
from staygpu.notify.outbox import Outbox
from staygpu.own_log import log_change
from staygpu.web.server import listen_on, serve
from staygpu.web.site import Site
from staygpu_exporter.assess.incidents import Incidents
from staygpu_exporter.checkpoint import Checkpoint
from staygpu_exporter.clock import Clock
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.change import Sink
from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.job import Wanted
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_exporter.model.value import Value, replace
from staygpu_exporter.monitor import Monitor
from staygpu_exporter.observe.observations import WatchSettings
from staygpu_exporter.web_client import url_of
from staygpu_watchdog.policy.decision import Limits
from staygpu_watchdog.remedies.guard.guards import Guards
from staygpu_watchdog.remedies.keep_alive import KeepAlives
from staygpu_watchdog.remedies.kill_runner import Kills
from staygpu_watchdog.remedies.move_back import Moves
from staygpu_watchdog.remedies.restart.preflight import Preflights
from staygpu_watchdog.remedies.restart.sequence import Restarts
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.history import History
from staygpu_watchdog.store.journal import Journal
from staygpu_watchdog.store.pause import read_pause
from staygpu_watchdog.watchdog import Watchdog

_EXIT_TO_HEAL = 75
# A step assesses every container, so one for each log line would cost the square of their number.
_REST_PER_STEP, _LONGEST_REST = 40, 0.5
_LAST_MESSAGE_WITHIN = 6  # Docker kills ten seconds after its stop signal, and the loop may rest for three of them

log = structlog.get_logger()


class Tuning(Value):
    limits: Limits
    interval: float = 5.0
    probe_interval: float = 15.0
    stuck_after: float = 300.0
    preflight: str = "auto"


class Loop:
    def __init__(self, backends: Backends, tuning: Tuning, state_dir: Path, jobs: Jobs) -> None:
        self._jobs, self._journal, clock = jobs, Journal(state_dir, jobs.clock), jobs.clock
        watching = WatchSettings(tuning.interval, tuning.probe_interval, tuning.limits.trust_log, tuning.stuck_after)
        self._history = History(state_dir, clock)
        past = self._history.contents
        incidents = Incidents(past.open, past.watched_until - clock.skew(past.clock))
        self._monitor = Monitor(backends, watching, jobs, incidents, Checkpoint(state_dir, clock.boot().boot))
        self._outbox = Outbox(backends.destinations, backends.send, state_dir, past, jobs)
        self._heartbeat = Heartbeat(backends.heartbeat, jobs)
        self._watchdog = Watchdog(
            limits=tuning.limits,
            journal=self._journal,
            read_pause=partial(read_pause, state_dir, clock),
            guards=Guards(backends.guard, self._journal, jobs),
            moves=Moves(self._journal, backends.connect, jobs, tuning.limits.drain_timeout),
            keep_alives=KeepAlives(self._journal, backends.connect, jobs),
            preflights=Preflights(backends.restarter, backends.driver, jobs, tuning.preflight),
            restarts=Restarts(Remedy.RESTART, self._journal, backends.restarter, backends.connect, jobs),
            starts=Restarts(Remedy.START, self._journal, backends.restarter, backends.connect, jobs),
            kills=Kills(self._journal, backends.runtime, backends.connect, jobs),
        )
        self._sinks: list[Sink] = [log_change, self._history.note]
        self._wanted: Wanted = frozenset()

    def ask(self) -> float:
        """Starts the jobs that are due. Returns how long to wait for their answers before the next step."""
        return self._monitor.ask(self._wanted)

    def needs_a_step(self) -> bool:
        """Steps are most of the idle CPU time."""
        return self._jobs.wait(0) or not self._monitor.is_resting

    def step(self) -> tuple[Snapshot, Report]:
        self._journal.keep_up()
        self._jobs.collect()
        snapshot = self._monitor.look()
        report = self._watchdog.step(snapshot)
        self._wanted = report.wanted
        for reading in report.readings:
            self._monitor.apply(reading)
        for change, sink in product((*snapshot.changes, *report.changes), self._sinks):
            sink(change)
        history, outbox = self._history, self._outbox
        stopped = (seen.container.name for seen in snapshot.assessments if not seen.container.running)
        history.keep_up(watching=bool(snapshot.listing and not snapshot.listing.problem), stopped=stopped)
        problems = tuple(filter(None, [history.file.problem, *outbox.problems, self._heartbeat.problem]))
        report = replace(report, history=history.contents, notifications=dict(outbox.outcomes), sink_problems=problems)
        outbox.step(snapshot, report)
        self._heartbeat.step(snapshot)
        return snapshot, report

    def close(self) -> None:
        """Waits for a message that is on its way, or the next sidecar would send it again."""
        self._history.save()
        deadline = self._jobs.clock.now() + _LAST_MESSAGE_WITHIN
        while self._jobs.is_running("notify") and self._jobs.clock.now() < deadline:
            self._jobs.wait(0.1)
            self._jobs.collect()


def run_sidecar(backends: Backends, tuning: Tuning, listen: tuple[str, int], state_dir: Path) -> int:
    """Returns the exit status."""
    stop: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _frame: stop.append(number))
    site, listener = Site(simulated=backends.simulated), listen_on(*listen)
    log.info("Started.", version=VERSION, mode=tuning.limits.mode, page=url_of(listen[0], listener.getsockname()[1]))

    jobs = Jobs(Clock())
    loop = Loop(backends, tuning, state_dir, jobs)
    with closing(backends.driver), closing(loop):
        serve(site, listener)
        gc.freeze()  # so that a collection skips all that was imported
        report, rests_until = Report(), 0.0
        while not stop:
            try:
                jobs.wait(loop.ask())
                if not loop.needs_a_step():
                    continue
                jobs.gather(rests_until - time.monotonic(), until_a_job_ends=bool(report.wanted))
                began = time.thread_time()
                snapshot, report = loop.step()
                rests_until = time.monotonic() + min((time.thread_time() - began) * _REST_PER_STEP, _LONGEST_REST)
            except Exception:
                log.exception("A step failed unexpectedly. The loop goes on.")
                time.sleep(1)
                continue
            site.publish(snapshot, report)
            if report.changes:
                gc.collect()  # a remedy's HTTP calls leave reference cycles, which Python lets pile up for megabytes
            if report.must_exit:
                return _EXIT_TO_HEAL
    log.info("Stopped.")
    return 0
