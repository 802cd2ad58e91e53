"""A running staygpu, seen as its users see it: through HTTP and its log."""

import json
import os
import re
import subprocess
import time

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import STAYGPU, fetch, until
from tests.harness.alerts import assert_alerts


class Endpoint:
    def __init__(self, url):
        self.url = url

    def status(self):
        return json.loads(fetch(f"{self.url}status"))

    def container(self, name="box"):
        return next((entry for entry in self.status()["containers"] if entry["name"] == name), {})

    def samples(self, name, **labels):
        families = text_string_to_metric_families(fetch(f"{self.url}metrics"))
        named = (sample for family in families for sample in family.samples if sample.name == f"staygpu_{name}")
        return [sample for sample in named if labels.items() <= sample.labels.items()]

    def value(self, name, **labels):
        """None where there is no such series."""
        samples = self.samples(name, **labels)
        assert len(samples) <= 1, samples
        return samples[0].value if samples else None

    def wait_for(self, name, value=1, within=90, **labels):
        try:
            until(lambda: self.value(name, **labels) == value, within, every=0.2)
        except AssertionError as error:
            raise AssertionError(f"{name}{labels} is not {value}: {error}\n{fetch(f'{self.url}status')}") from None

    def wait_for_state(self, state, name="box"):
        self.wait_for("container_state", container_name=name, state=state)

    def wait_for_hold(self, reason, name="box"):
        self.wait_for("watchdog_held", container_name=name, reason=reason)

    def wait_for_cure(self, name="box", count=1, within=150):
        self.wait_for("recoveries_total", count, within, container_name=name, outcome="success")
        self.wait_for_state("ok", name)

    def through_probes(self, name="box", count=4):
        """Yields the container after each of its next probes or, if it is not probed, after as many readings."""
        for _ in range(count):
            before = self._last_look(name)
            until(lambda before=before: self._last_look(name) != before)
            yield self.container(name)

    def _last_look(self, name):
        return self.container(name)["probed_at"] or self.status()["at"]

    def wait_for_probes(self, name="box", count=4):
        return list(self.through_probes(name, count))[-1]

    def assert_raises_no_alert(self):
        """If its scrape stayed as it is for an hour."""
        samples = (line.rpartition(" ") for line in fetch(f"{self.url}metrics").splitlines() if line[0] != "#")
        assert_alerts({key: f"{float(value):f}x60" for key, _, value in samples}, [])

    def assert_is_well(self, name="box"):
        self.wait_for_state("ok", name)
        self.assert_raises_no_alert()

    def assert_leaves_alone(self, name="box"):
        for seen in self.through_probes(name):
            assert (seen["attempts"], seen["watchdog"]["held"]) == ([], None), seen
            assert seen["state"] not in ("fallback", "at_risk"), seen


class Sidecar(Endpoint):
    def __init__(self, directory, *arguments, variables=None, program=(STAYGPU, "run")):
        self.state_dir, self._log = directory / "state", directory / f"sidecar-{time.time_ns()}.log"
        environment = os.environ | {"STAYGPU_LISTEN": "127.0.0.1:0", "STAYGPU_STATE_DIR": str(self.state_dir)}
        with self._log.open("w") as file:
            command = [str(part) for part in (*program, *arguments)]
            self.process = subprocess.Popen(command, stderr=file, cwd=directory, env=environment | (variables or {}))
        super().__init__(until(self._address, every=0.02))

    def _address(self):
        found = re.search(r"http://[\w.:\[\]]+/", self.text())
        assert found or self.process.poll() is None, self.text()
        return found and found[0]

    def text(self):
        return self._log.read_text()

    def log(self):
        return [json.loads(line) for line in self.text().splitlines()]

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.terminate()
        return self.process.wait(30)
