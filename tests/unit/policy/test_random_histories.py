"""The real watchdog and its journal, through seeded random histories of a made-up host."""

import math
import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.engines.catalog import engine_named
from staygpu_exporter.model.container import Container, RunId
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.job import Job
from staygpu_exporter.model.readings import Access, Listing, Probe
from staygpu_exporter.model.snapshot import Activity, Assessment, Snapshot
from staygpu_exporter.model.vocabulary import State
from staygpu_watchdog.policy.decision import Limits, Preflight, Reason
from staygpu_watchdog.remedies.guard.guards import Guards
from staygpu_watchdog.remedies.keep_alive import KeepAlives
from staygpu_watchdog.remedies.kill_runner import Kills
from staygpu_watchdog.remedies.move_back import Moves
from staygpu_watchdog.remedies.restart.preflight import Preflights
from staygpu_watchdog.remedies.restart.restarter import NotSentError, Restarter
from staygpu_watchdog.remedies.restart.sequence import Restarts
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.journal import Journal
from staygpu_watchdog.store.pause import Pause
from staygpu_watchdog.watchdog import Watchdog
from tests.loop.machine import HandedClock

LIMITS = Limits()


@dataclass
class Server:
    name: str
    run: int = 0
    stopped_at: float | None = None  # in loop time
    lost: bool = False
    logged_loss: bool = False  # real or forged
    probe_blind: bool = False
    busy: bool = False
    probe: Probe | None = None
    restarts: list[float] = field(default_factory=list)

    def start(self, *, lost=False):
        self.run, self.stopped_at, self.lost, self.logged_loss, self.probe = self.run + 1, None, lost, False, None


class Host(Restarter):
    def __init__(self, seed, directory):
        self.random, self.directory = random.Random(seed), directory
        self.servers = {name: Server(name) for name in ("one", "two")}
        self.clock, self.pause = HandedClock(), Pause()
        self.driver_broken = self.incurable = False
        self.violations, self.holds = [], Counter()
        self.start_sidecar()

    @property
    def now(self):
        return self.clock.now()

    def start_sidecar(self):
        self.jobs, self.report = [], Report()
        clock = self.clock
        self.journal = journal = Journal(self.directory, clock)
        self.runner = jobs = Jobs(clock, lambda _key, job: self.jobs.append(job))
        self.watchdog = Watchdog(
            limits=LIMITS,
            journal=journal,
            read_pause=lambda: self.pause,
            guards=Guards(None, journal, jobs),
            moves=Moves(journal, None, jobs, 0),
            keep_alives=KeepAlives(journal, None, jobs),
            preflights=Preflights(self, None, jobs, "container"),
            restarts=Restarts(Remedy.RESTART, journal, self, None, jobs),
            starts=Restarts(Remedy.START, journal, self, None, jobs),
            kills=Kills(journal, None, None, jobs),
        )

    def try_starting(self, container, *, had_nodes):
        return Preflight(not self.driver_broken, "")

    def restart(self, container, **_):
        server = self.servers[container.name]
        if container.run.started != str(server.run) or server.stopped_at is not None:
            raise NotSentError("that run has ended")
        server.restarts.append(self.now)
        if not server.lost:
            self.violations.append("a restart without a loss")
        # A second is allowed for the time from the decision to the call.
        if sum(self.now - at < LIMITS.restart_window - 1 for at in server.restarts) > LIMITS.max_restarts:
            self.violations.append("a restart beyond the budget")
        server.stopped_at = self.now
        self.start(container)

    def start(self, container):
        if self.driver_broken:
            raise SourceError("the hook failed")
        self.servers[container.name].start(lost=self.incurable)

    def see(self, server):
        wanted, running = self.report.wanted, server.stopped_at is None
        if (server.name, Job.PROBE) in wanted or not server.probe or self.random.random() < 0.2:
            access = Access.CANNOT_TELL if server.probe_blind else Access.DENIED if server.lost else Access.OPEN
            server.probe = Probe(access, at=self.now)
        lost = server.probe.access is Access.DENIED or (server.logged_loss and server.probe.access is not Access.OPEN)
        run, stopped_at = (
            RunId(server.name, str(server.run)),
            None if running else server.stopped_at + self.clock.skew(),
        )
        sampled = (server.name, Job.SAMPLE) in wanted
        state = State.FALLBACK if server.logged_loss else State.AT_RISK
        proof = "EPERM" if server.probe.access is Access.DENIED else None
        faults = (Fault(cause=Cause.GPU_ACCESS_LOST, remedy=Remedy.RESTART, proof=proof, state=state),) * (
            lost and running
        )
        return Assessment(
            container=Container(
                name=server.name,
                run=run,
                running=running,
                engine=engine_named("ollama"),
                wants_gpu=True,
                stopped_at=stopped_at,
            ),
            state=state if faults else State.OK if running else State.DOWN,
            faults=faults,
            listed_at=self.now,
            probe=server.probe,
            has_gpu=not server.lost if running else None,
            activity=Activity(
                busy="it is computing" if server.busy else None, quiet=sampled and not server.busy, measured_at=self.now
            ),
        )

    def step(self, seconds):
        while self.jobs:
            self.jobs.pop(0)()
        self.clock.sleep(seconds)
        self.journal.keep_up()
        self.runner.collect()
        seen = tuple(map(self.see, self.servers.values()))
        self.report = self.watchdog.step(
            Snapshot(at=self.now, skew=self.clock.skew(), listing=Listing(at=self.now), assessments=seen)
        )
        assert not self.violations
        for assessment in seen:
            decision = self.report.decisions[assessment.container.name]
            self.holds[decision.held] += 1
            if assessment.faults:
                assert decision.held or decision.jobs or self.report.journal.open_attempt(assessment.container.name)

    def upset(self):
        server = self.random.choice(list(self.servers.values()))
        match self.random.randrange(40):
            case 0 | 1 | 2 | 3:
                server.lost = True
            case 4 | 5:
                server.logged_loss = True
            case 6:
                server.probe_blind = self.random.random() < 0.3
            case 7:
                server.busy = not server.busy
            case 8:
                server.start()
            case 9:
                self.driver_broken = self.random.random() < 0.3
            case 10:
                self.incurable = self.random.random() < 0.3
            case 11:
                self.pause = Pause(math.inf) if self.random.random() < 0.2 else Pause()
            case 12:
                self.clock.booted_at += self.random.choice([-1, 1]) * self.random.choice([30, 3600, 10**6])
            case 13 | 14 | 15:  # a kill, before or after the calls that were under way
                for job in self.jobs * self.random.randrange(2):
                    job()
                self.start_sidecar()


@pytest.mark.parametrize("seeds", [range(first, first + 10) for first in range(0, 40, 10)], ids=str)
def test_it_restarts_only_a_lost_server_within_the_budget_and_never_waits_without_a_reason(seeds, tmp_path_factory):
    holds, restarts = Counter(), 0
    for seed in seeds:
        host = Host(seed, tmp_path_factory.mktemp("state"))
        for _ in range(1000):
            host.upset()
            host.step(host.random.choice([0.5, 1, 1, 5, 30]))

        host.driver_broken = host.incurable = False
        for server in host.servers.values():
            server.probe_blind = server.busy = False
        for _ in range(400):
            host.pause = Pause(resumed_at=host.now)
            host.step(10)
        assert not any(server.lost and server.stopped_at is None for server in host.servers.values()), seed
        holds += host.holds
        restarts += sum(len(server.restarts) for server in host.servers.values())
    assert restarts > 50
    assert set(Reason) - set(holds) == {Reason.OBSERVE_MODE, Reason.NOT_RESTARTABLE, Reason.JOURNAL_FAILED}
