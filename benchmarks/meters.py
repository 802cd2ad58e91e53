"""Readings of a process and its children."""

import http.client
import os
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from itertools import product
from pathlib import Path

import psutil

from staygpu_exporter.text import MIB
from tests.harness import until
from tests.harness.lab import IMAGE
from tests.harness.sidecar import Endpoint


def family(pid):
    """With the process that reads NVML, which has a container of its own. A lab runs only one sidecar."""
    process, others = psutil.Process(pid), psutil.process_iter(["cmdline"])
    readers = (each for each in others if any(part.endswith("nvml_child.py") for part in each.info["cmdline"] or ()))
    readers = (each for each in readers if containerd_of(each) == containerd_of(process))
    return {process, *process.children(recursive=True), *readers}


def containerd_of(process):
    """Of a container's first process, whose parent is a shim."""
    with suppress(psutil.Error, ValueError, AttributeError):
        shim = process.parent().cmdline()
        return shim[shim.index("-address") + 1]
    return None


def cpu_seconds(pid):
    return sum(sum(process.cpu_times()[:4]) for process in family(pid))


def pss_mib(pid, field="Pss"):
    """Pss_Anon leaves out mapped files, whose share moves with the page cache and with their other users."""
    kib = 0
    for process in family(pid):
        with suppress(FileNotFoundError, ProcessLookupError):  # a child has just ended
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            kib += int(re.search(rf"^{field}: +(\d+)", rollup, re.MULTILINE)[1])
    return kib / 1024


def host_cpu_seconds():
    times = psutil.cpu_times()
    return times.user + times.nice + times.system + times.irq + times.softirq


def run_to_the_end(*command):
    """Its output, its CPU seconds and its peak memory in MiB. The kernel's own peak would include the parent's."""
    with (
        tempfile.TemporaryFile("w+") as output,
        psutil.Popen(command, stdout=output, stderr=subprocess.DEVNULL) as process,
    ):
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.01)
        output.seek(0)
        return output.read(), ended[2].ru_utime + ended[2].ru_stime, peak / MIB


def scrape_ms(expected, count=30):
    """The median for each port in `expected`. They take turns, and keep a connection if the server allows that."""
    times = {port: [] for port in expected}
    with ExitStack() as stack:
        kept = {port: stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", port))) for port in times}
        for _, (port, connection) in product(range(count), kept.items()):
            time.sleep(1.6)  # so that the snapshot changes between scrapes, as it does between Prometheus's
            began = time.perf_counter()
            connection.request("GET", "/metrics")
            body = connection.getresponse().read()
            times[port].append(time.perf_counter() - began)
            assert expected[port].encode() in body
    return [statistics.median(each) * 1000 for each in times.values()]


class Imaged(Endpoint):
    """The sidecar as users run it. In its image it shares no memory with the benchmark's own Python."""

    port = 11487

    def __init__(self, lab, *flags, docker_host=""):
        super().__init__(f"http://127.0.0.1:{self.port}/")
        self.lab = lab
        options = ("--pid", "host", "--network", "host", "-u", "0", "-v", f"{lab.socket}:/var/run/docker.sock")
        lab.docker("run", "-d", "--name", "sidecar", *options, "-e", f"DOCKER_HOST={docker_host}", IMAGE, "run", *flags)
        until(self.status)

    @property
    def pid(self):
        return int(self.lab.docker("inspect", "-f", "{{.State.Pid}}", "sidecar"))

    def close(self):
        self.lab.docker("rm", "-f", "sidecar")
