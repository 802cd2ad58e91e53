"""Measures staygpu beside mtail and node_exporter: python -m benchmarks.bench [PART ...]

The parts are logs, idle, delays, scale, busy and pod.
"""

import compileall
import json
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil

import staygpu
import staygpu_exporter
from benchmarks.meters import Imaged, cpu_seconds, host_cpu_seconds, pss_mib, run_to_the_end, scrape_ms
from benchmarks.workload import write_log
from staygpu_exporter.collect.schedule import GUARDED_SLOWDOWN
from staygpu_exporter.text import GIB
from tests.harness import STAYGPU, fetch, until
from tests.harness.cluster import Cluster
from tests.harness.lab import GPU, Box, Lab

MTAIL = ("mtail", "--logtostderr", "--progs", Path(__file__).with_name("ollama.mtail"))
NODE_EXPORTER = (
    "prometheus-node-exporter",
    "--web.listen-address=127.0.0.1:9100",
    *("--collector.disable-defaults", "--collector.meminfo", "--collector.loadavg"),
)
IDLE_SECONDS = 120
GUARDED_INTERVAL = 15 * GUARDED_SLOWDOWN


def show(what, value, unit, *, peer=None, limit=None):
    """With a peer's value, the limit is on the ratio."""
    judged = value / peer if peer else value
    beside = f"against {peer:.2f} {unit}, ratio {judged:.2f}" if peer else ""
    verdict = "" if limit is None else f"{'met' if judged <= limit else 'MISSED'} (at most {limit:g})"
    print(f"{what:<54}{value:8.2f} {unit:<5}{beside:<34}{verdict}", flush=True)


def logs(lab):
    small, big = (write_log(lab.path / f"{size}.log", size) for size in (10, 100))
    # As pip does for an installed copy. A checkout has no bytecode where PYTHONDONTWRITEBYTECODE is set.
    for package in (staygpu, staygpu_exporter):
        compileall.compile_dir(package.__path__[0], quiet=1)
    # The best of three turns each, since a shared machine's speed drifts.
    turns = [(mtail(big), diagnose(big), diagnose(small)) for _ in range(3)]
    mtail_cpu, (cpu, peak), (small_cpu, small_peak) = map(min, zip(*turns, strict=True))
    show("diagnose 100 MB: CPU, against mtail", cpu, "s", peer=mtail_cpu, limit=0.25)
    show("diagnose 100 MB: CPU, against 10 MB", cpu, "s", peer=small_cpu, limit=10)
    show("diagnose 100 MB: peak memory, against 10 MB", peak, "MiB", peer=small_peak, limit=1.1)
    _, small_peak, _ = backlog(lab, small)
    for name, options in (("", ()), (", TTY", ("-t",))):
        cpu, peak, slowest = backlog(lab, big, *options)
        show(f"backlog of 100 MB{name}: CPU, against mtail", cpu, "s", peer=mtail_cpu, limit=1)
        show(f"backlog of 100 MB{name}: peak PSS, against 10 MB", peak, "MiB", peer=small_peak, limit=1.1)
        show(f"backlog of 100 MB{name}: slowest scrape meanwhile", slowest, "s", limit=1)


def mtail(log):
    output, cpu, _ = run_to_the_end(*MTAIL, "--one_shot", "--one_shot_format=prometheus", "--logs", log.path)
    expected = {
        "context_errors": log.context_errors,
        "loads_finished": log.loads,
        "request_seconds_count": log.requests,
    }
    for name, count in expected.items():
        assert float(re.search(rf"^{name}\S* (\S+)", output, re.MULTILINE)[1]) == count, f"mtail missed {name}"
    return cpu


def diagnose(log):
    output, cpu, peak = run_to_the_end(STAYGPU, "diagnose", "--json", log.path)
    report = json.loads(output)
    assert (report["cuda_context_errors"]["800"], len(report["loads"])) == (log.context_errors, log.loads)
    return cpu, peak


def backlog(lab, log, *options):
    script = (
        "--entrypoint",
        "sh",
        "ollama/ollama:0.9.0",
        "-c",
        "cat /log; echo END; exec ollama serve 2>/dev/null >&2",
    )
    lab.docker("run", "-d", "--name", "box", "-v", f"{log.path}:/log:ro", *GPU, *options, *script)
    until(lambda: "END" in lab.docker("logs", "--tail", "1", "box"), within=300, every=1)
    peak = slowest = 0
    with closing(Imaged(lab, "--container", "box")) as sidecar:
        pid, deadline = sidecar.pid, time.monotonic() + 300
        while time.monotonic() < deadline:
            began = time.perf_counter()
            counted = sidecar.value("request_duration_seconds_count")
            slowest, peak = max(slowest, time.perf_counter() - began), max(peak, pss_mib(pid))
            if counted:
                break
            time.sleep(0.2)
        assert (counted, sidecar.value("cuda_context_errors_total", code="800")) == (log.requests, log.context_errors)
        cpu = cpu_seconds(pid)
    lab.clear()
    return cpu, peak, slowest


def idle(lab):
    box = lab.ollama()
    box.ask(keep_alive=-1)
    (log := lab.path / "followed.log").touch()
    with ExitStack() as stack:
        peers = []
        for command in ((*MTAIL, "--logs", log, "--address", "127.0.0.1", "--port", "3903"), NODE_EXPORTER):
            peers.append(stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL)))
            stack.callback(peers[-1].kill)
        sidecar = stack.enter_context(closing(Imaged(lab, f"--probe-interval={GUARDED_INTERVAL}")))
        sidecar.wait_for("model_placement", placement="gpu")
        until(lambda: sidecar.value("container_gpu_memory_bytes"))  # or the start of NVML's reader would count as idle
        log.write_text(box.log())
        until(lambda: re.search(r"loads_finished\S* 1", fetch("http://127.0.0.1:3903/metrics")))
        show("idle, scraped every 15 s: CPU", own_share := idle_share(sidecar, 3903, 9100), "%")
        ours, theirs = scrape_ms({sidecar.port: "placement", 9100: "node_load1"})
        show("scrape: median, against node_exporter", ours, "ms", peer=theirs, limit=3)
        theirs = sum(pss_mib(peer.pid) for peer in peers)
        show("idle: PSS, against mtail and node_exporter", pss_mib(sidecar.pid), "MiB", peer=theirs, limit=2)

    cost = (host_share(lab, "1") - host_share(lab, "0")) * 1000
    assert cost > 0, "the machine was busy with something else"
    show("one probe: CPU of the whole host", cost, "ms")
    show("probes of an unguarded container: CPU of the host", cost / 10 / 15, "%")
    show("idle CPU with the probes of a guarded container", own_share + cost / 10 / GUARDED_INTERVAL, "%", limit=0.2)


def idle_share(sidecar, *other_ports, seconds=IDLE_SECONDS):
    pid = sidecar.pid
    before, began = cpu_seconds(pid), time.monotonic()
    for _ in range(seconds // 15):
        time.sleep(15)
        for port in (sidecar.port, *other_ports):
            fetch(f"http://127.0.0.1:{port}/metrics")
    return 100 * (cpu_seconds(pid) - before) / (time.monotonic() - began)


def host_share(lab, probe_interval, seconds=30):
    """CPU seconds of the whole machine for each second or, with probes, for each probe."""
    with closing(Imaged(lab, "--probe-interval", probe_interval)) as sidecar:
        sidecar.wait_for_state("ok")
        since, before = time.time(), host_cpu_seconds()
        time.sleep(seconds)
        spent = host_cpu_seconds() - before
    probes = lab.docker(
        "events", "--since", since, "--until", since + seconds, "-f", "event=exec_die", "-f", "container=box"
    )
    return spent / (len(probes.splitlines()) or seconds)


def delays(lab):
    """The longest of several tries, at default settings."""
    box, to_metric, from_idle, from_fallback = lab.ollama(), [], [], []
    with closing(Imaged(lab)) as sidecar:
        sidecar.wait_for_state("ok")
        for count in range(1, 21):
            box.ask(1)
            began = time.time()
            until(lambda count=count: sidecar.value("request_duration_seconds_count") == count, every=0.01)
            to_metric.append(time.time() - began)
    box.unload()
    for _ in range(3):
        from_idle.append(time_to_restart(lab, box.revoke))  # just after a probe, which is the worst moment
    for _ in range(3):
        box.load()
        from_fallback.append(time_to_restart(lab, lambda: (box.revoke(), box.load(options={"num_ctx": 512}))))
        box.unload()
    show("from a log line to its metric", max(to_metric), "s", limit=1)
    show("from an idle loss to the restart", max(from_idle), "s", limit=20)
    show("from a fallback to the restart", max(from_fallback), "s", limit=3)


def time_to_restart(lab, break_it):
    with closing(Imaged(lab)) as sidecar:
        sidecar.wait_for("container_gpu_accessible")
        break_it()
        began = time.time()
        sidecar.wait_for_cure()
        assert Box(lab, "box").is_running()
        return sidecar.value("last_restart_timestamp_seconds") - began


def scale(lab):
    """One container in five is Ollama with a model loaded. The others only have the GPU."""
    readings = []
    for count in (5, 50):
        for number in range(sum(name.startswith("box-") for name in lab.names()), count):
            if number % 5:
                idler = ("--network=none", "--stop-signal=KILL", "--entrypoint=sleep", "ollama/ollama:0.9.0", "9999")
                lab.docker("run", "-d", "--name", f"box-{number}", "-l", "staygpu.engine=generic", *GPU, *idler)
            else:
                lab.ollama(f"box-{number}").ask(1, keep_alive=-1)
        with closing(Imaged(lab, "--watch=all", f"--probe-interval={GUARDED_INTERVAL}")) as sidecar:
            until(lambda count=count: sum(s.value for s in sidecar.samples("container_state", state="ok")) == count)
            time.sleep(15)
            readings.append(
                (idle_share(sidecar, seconds=60), pss_mib(sidecar.pid), *scrape_ms({sidecar.port: "box"}, 10))
            )
    rows = (("idle CPU", "%", 10), ("PSS", "MiB", 1.3), ("scrape", "ms", 10))
    for (what, unit, limit), few, many in zip(rows, *readings, strict=True):
        show(f"50 GPU containers: {what}, against 5", many, unit, peer=few, limit=limit)


def busy(lab):
    """Each server is an Ollama with a model loaded, and gets a request a second."""
    lab.switch("total", 80 * GIB)
    boxes, readings = [], []
    for count in (5, 50):
        for number in range(len(boxes), count):
            boxes.append(lab.ollama(f"box-{number}"))
            boxes[-1].load(keep_alive=-1)
        with closing(Imaged(lab, f"--probe-interval={GUARDED_INTERVAL}")) as sidecar:
            until(lambda count=count: sum(s.value for s in sidecar.samples("container_state", state="ok")) == count)
            readings.append(under_traffic(sidecar, boxes))
    (few, *_), (many, lag, threads) = readings
    show("50 servers, 50 requests a second: CPU, against 5", many, "%", peer=few, limit=10)
    show("50 servers: longest until a request was counted", lag, "s", limit=5)
    show("50 servers: most threads", threads, "")


def under_traffic(sidecar, boxes, seconds=90):
    """The requests have no prompt, since 50 answers a second would take the whole machine."""

    def counted():
        return sum(each.value for each in sidecar.samples("request_duration_seconds_count"))

    def keep_asking(number, url):
        for second in range(seconds):
            time.sleep(max(began + second + number / len(boxes) - time.monotonic(), 0))
            fetch(url, b'{"model": "tiny", "keep_alive": -1}')
            answered_at.append(time.monotonic())

    urls, answered_at, pid, lag, threads = [box.url("/api/generate") for box in boxes], [], sidecar.pid, 0, 0
    before, cpu, began = counted(), cpu_seconds(pid), time.monotonic()
    with ThreadPoolExecutor(len(boxes)) as pool:
        clients = pool.map(keep_asking, range(len(boxes)), urls)
        for _ in range(seconds // 15):
            time.sleep(14)
            asked_at, uncounted = time.monotonic(), int(counted() - before)
            lag = max(lag, asked_at - min(answered_at[uncounted:], default=asked_at))
            threads = max(threads, psutil.Process(pid).num_threads())
        list(clients)
    share = 100 * (cpu_seconds(pid) - cpu) / (time.monotonic() - began)
    until(lambda: counted() - before == len(answered_at) == seconds * len(boxes))
    return share, lag, threads


def pod(lab):
    def calls():
        rows = re.findall(
            r'^apiserver_request_total\{.*resource="pods".*\} (\d+)',
            cluster.kubectl("get", "--raw", "/metrics"),
            re.MULTILINE,
        )
        return sum(map(int, rows))

    with Cluster(lab) as cluster, cluster.network():
        (pod,) = cluster.apply(lab.path / "manifests")
        pod.ask(keep_alive=-1)
        pod.sidecar.wait_for("model_placement", placement="gpu")
        time.sleep(20)
        before = calls()
        time.sleep(IDLE_SECONDS)
        show("an idle pod: calls to the Kubernetes API a minute", (calls() - before) * 60 / IDLE_SECONDS, "")
        show("a pod with one GPU and one model: series", fetch(f"{pod.sidecar.url}metrics").count("\nstaygpu_"), "")


def main():
    parts = {part.__name__: part for part in (logs, idle, delays, scale, busy, pod)}
    if unknown := set(sys.argv[1:]) - set(parts):
        sys.exit(f"No such part: {', '.join(unknown)}. There are {', '.join(parts)}.")
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    print(f"{psutil.cpu_count()} cores of {model}, and a simulated card")
    with Lab() as lab, lab.network():
        lab.build_image()
        lab.script("image", "ollama/ollama:0.9.0")
        for name in sys.argv[1:] or parts:
            parts[name](lab)
            lab.clear()


if __name__ == "__main__":
    main()
