"""Runs the sidecar's loop on a Machine, one job at a time, and reads it as a user would."""

import json

from staygpu.app import Loop, Tuning
from staygpu.backends import Backends
from staygpu.notify.sender import Destination
from staygpu.notify.urls import Destinations
from staygpu.status.document import status_document
from staygpu.web.scrape import all_families
from staygpu_exporter.collect.jobs import Jobs
from staygpu_watchdog.policy.decision import Limits

_IDLE_TICK = 0.05


class Rig:
    def __init__(self, machine, directory, **settings):
        self.machine, self.directory, self.settings = machine, directory, settings
        self.hanging = set()  # the kinds of job that do not end
        self.start()

    def start(self):
        """A new sidecar on the same state directory. The old one's jobs die with it."""
        machine, settings = self.machine, dict(self.settings)
        pace = {name: settings.pop(name) for name in ("probe_interval", "stuck_after", "preflight") if name in settings}
        self.pending = []
        jobs = Jobs(machine.clock, lambda key, job: self.pending.append((key, machine.clock.uptime, job)), room=0)
        world = Backends(
            runtime=machine,
            restarter=machine,
            driver=machine,
            connect=machine.connect,
            guard=machine.guard,
            destinations=Destinations(
                tuple(Destination(url, url) for url in settings.pop("notify", ())), settings.pop("mistakes", ())
            ),
            send=machine.send,
            heartbeat=settings.pop("heartbeat", None),
        )
        self.loop = Loop(world, Tuning(Limits(**settings), **pace), self.directory, jobs)
        self.step()

    def step(self, least_pause=0):
        pause, clock = max(self.loop.ask(), least_pause), self.machine.clock
        started, self.pending = self.pending, []
        for key, since, job in started:
            if key[0] in self.hanging or self.machine.blocks(key, clock.uptime - since):
                self.pending.append((key, since, job))
            else:
                job()
        clock.sleep(_IDLE_TICK if len(self.pending) < len(started) else max(pause, _IDLE_TICK))
        if self.loop.needs_a_step():
            self.snapshot, self.report = self.loop.step()

    def run(self, seconds):
        """In a long wait, a step that starts no job is followed by the loop's longest rest."""
        end = self.machine.clock.uptime + seconds
        while self.machine.clock.uptime < end:
            self.step(least_pause=3 if seconds >= 300 else 0)
        return self

    def until(self, condition, within=600):
        end = self.machine.clock.uptime + within
        while not condition():
            assert self.machine.clock.uptime < end, json.dumps(self.status(), indent=1)
            self.step()

    def status(self):
        return status_document(self.snapshot, self.report, simulated=False)

    def container(self, name="box"):
        return next((entry for entry in self.status()["containers"] if entry["name"] == name), {})

    def held(self, name="box"):
        return self.container(name)["watchdog"]["held"]

    def series(self):
        return sum(len(family.samples) for family in all_families(self.snapshot, self.report))

    def value(self, name, **labels):
        samples = (sample for family in all_families(self.snapshot, self.report) for sample in family.samples)
        found = [s.value for s in samples if s.name == f"staygpu_{name}" and labels.items() <= s.labels.items()]
        assert len(found) <= 1
        return found[0] if found else None
