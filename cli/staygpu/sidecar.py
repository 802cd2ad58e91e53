"""Joins the parts, and runs the one loop that owns all state: sources -> monitor -> watchdog -> what HTTP shows."""

import signal
import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import structlog

from staygpu import VERSION
from staygpu.web.routes import Routes
from staygpu.web.server import Server
from staygpu_exporter.cursors import Cursors
from staygpu_exporter.monitor import Monitor, Wanted
from staygpu_exporter.sources.feeds import Feeds
from staygpu_exporter.sources.protocols import Connect, Host, Runtime
from staygpu_exporter.tracker import Watching
from staygpu_watchdog.decision import Limits
from staygpu_watchdog.journal import Journal
from staygpu_watchdog.pauses import read_pause
from staygpu_watchdog.preflights import Preflights
from staygpu_watchdog.recovery import Recovery
from staygpu_watchdog.restarters import Restarter
from staygpu_watchdog.watchdog import Watchdog
from staygpu_watchdog.worker import Worker

_EXIT_TO_HEAL = 75

log = structlog.get_logger()


@dataclass(frozen=True)
class World:
    """Everything outside the process."""

    runtime: Runtime
    restarter: Restarter
    host: Host
    connect: Connect
    simulated: bool = False


@dataclass(frozen=True)
class Tuning:
    limits: Limits
    interval: float = 5.0
    probe_interval: float = 15.0
    preflight: str = "auto"


def run_sidecar(world: World, tuning: Tuning, listen: tuple[str, int], state_dir: Path) -> int:
    """Returns the exit status."""
    stop: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _frame: stop.append(number))
    routes = Routes(simulated=world.simulated)
    server = Server(listen, routes.answer)
    log.info("Started.", version=VERSION, mode=tuning.limits.mode, page=server.url)

    feeds = Feeds(world.runtime, world.host, world.connect, tuning.interval)
    monitor = Monitor(feeds, Cursors(state_dir), Watching(tuning.probe_interval, tuning.limits.trust_log))
    journal, worker = Journal(state_dir), Worker(feeds.wake)
    preflights = Preflights(world.restarter, worker, tuning.preflight)
    recovery = Recovery(journal, world.restarter, world.connect, worker)
    watchdog = Watchdog(tuning.limits, journal, partial(read_pause, state_dir), worker, preflights, recovery)

    with closing(feeds):
        server.start()
        feeds.start()
        wanted = Wanted()
        while not stop:
            try:
                snapshot = monitor.step(wanted)
                report = watchdog.step(snapshot)
            except Exception:
                log.exception("A step failed unexpectedly. The loop goes on.")
                time.sleep(1)
                continue
            routes.publish(snapshot, report)
            wanted = report.wanted
            if report.must_exit:
                return _EXIT_TO_HEAL
    log.info("Stopped.")
    return 0
