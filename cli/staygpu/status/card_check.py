"""What `staygpu check-card` checks. Its lines are for posting, so they name no container, model, path or UUID."""

import csv
import platform
from collections.abc import Iterator
from contextlib import closing, suppress

from staygpu import VERSION
from staygpu.backends import Backends
from staygpu.status.checks import Check, Mark, guarding_of
from staygpu.status.look import look_once
from staygpu_exporter.assess.exposure import is_exposed
from staygpu_exporter.gpus.nvidia.driver import NvidiaDriver
from staygpu_exporter.gpus.nvidia.nvml import Nvml
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.readings import Gpu, HostReading, Listing
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.text import MIB, plain, size_text
from staygpu_watchdog.remedies.guard.guards import Guard

# nvidia-smi's field, the reading and its factor, and how far the two may drift apart in a second.
_FIELDS = (
    ("memory.total", "memory_total", 1 / MIB, 1),
    ("memory.used", "memory_used", 1 / MIB, 256),
    ("memory.free", "memory_free", 1 / MIB, 256),
    ("temperature.gpu", "temperature", 1, 5),
    ("power.draw", "power", 1, 50),
    ("utilization.gpu", "utilization", 100, 50),
)


def check_card(backends: Backends) -> Iterator[Check]:
    assert isinstance(backends.driver, NvidiaDriver)
    with closing(backends.driver) as driver:
        snapshot = look_once(backends)
        readings = list(_beside_nvidia_smi(driver.read(()), driver.nvml))
    yield Check(Mark.OK, "staygpu", f"{VERSION} on Linux {platform.release()}, {platform.machine()}")
    yield from readings
    listing = snapshot.listing
    if not listing or listing.problem:
        yield Check(Mark.WARN, "Containers", "staygpu cannot list them. `staygpu doctor` says why.")
        return
    for runtime in {container.platform for container in listing.watched}:
        cgroups = f"cgroup v{runtime.cgroup_version or '?'} with the {runtime.cgroup_driver or '?'} driver"
        yield Check(Mark.OK, "Runtime", f"{runtime.name} {'.'.join(map(str, runtime.version))}, {cgroups}")
    for number, seen in enumerate(snapshot.assessments, 1):
        yield from _container(f"Container {number}", seen)
    yield from _loss_and_guard(snapshot, backends.guard)


def _beside_nvidia_smi(host: HostReading, nvml: Nvml) -> Iterator[Check]:
    if not host.gpus:
        yield Check(Mark.FAIL, "NVML", f"NVIDIA's management library gives no readings: {host.problem}.")
        return
    rows = _nvidia_smi(nvml, "--query-gpu=" + ",".join(["uuid", *(field[0] for field in _FIELDS)]))
    if rows is None:
        failure = "It does not run where staygpu reads the cards, so the readings cannot be compared."
        yield Check(Mark.FAIL, "nvidia-smi", f"{failure} Check that it works on the host, and in a GPU container.")
        return
    for gpu in host.gpus:
        yield Check(Mark.OK, f"GPU {gpu.index}", f"{plain(gpu.name)}, driver {plain(gpu.driver)}")
        yield from _readings(gpu, next((row[1:] for row in rows if row[:1] == [gpu.uuid]), []))
    listed = sum(_number(row[0]) or 0 for row in _nvidia_smi(nvml, "--query-compute-apps=used_memory") or () if row)
    named = sum(host.holders.values()) / MIB
    told = f"staygpu knows who holds {named:.0f} MiB; nvidia-smi lists {listed:.0f} MiB for CUDA programs"
    yield Check(Mark.OK if named >= listed - 256 else Mark.FAIL, "Holders", told)


def _readings(gpu: Gpu, row: list[str]) -> Iterator[Check]:
    for index, (field, reading, factor, drift) in enumerate(_FIELDS):
        value, theirs = getattr(gpu, reading), _number(row[index]) if index < len(row) else None
        ours = None if value is None else value * factor
        agree = ours == theirs if ours is None or theirs is None else abs(ours - theirs) <= drift
        shown = ("none" if each is None else f"{each:.0f}" for each in (ours, theirs))
        yield Check(Mark.OK if agree else Mark.FAIL, field, "staygpu reads {}, nvidia-smi {}".format(*shown))


def _nvidia_smi(nvml: Nvml, query: str) -> list[list[str]] | None:
    output = nvml.nvidia_smi(query, "--format=csv,noheader,nounits")
    return None if output is None else list(csv.reader(output.splitlines(), skipinitialspace=True))


def _number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None


def _container(label: str, seen: Assessment) -> Iterator[Check]:
    causes = f" ({', '.join(sorted(seen.causes))})" if seen.causes else ""
    probe = seen.probe.access if seen.probe else "not run"
    server = f"{seen.container.engine.name} {plain(seen.version or '', 20)}".strip()
    yield Check(Mark.OK, label, f"{server}: {seen.state}{causes}; its GPU device: {probe}")
    for model in (model for model in seen.models if model.logged and model.vram is not None):
        # A runner that is on the CPU by choice may still hold a CUDA context.
        agree = bool(model.vram) or model.logged is Placement.CPU
        told = f"The log puts it on: {model.logged}. Its runner holds {size_text(model.vram or 0)} of VRAM."
        yield Check(Mark.OK if agree else Mark.FAIL, "A model", told)


def _loss_and_guard(snapshot: Snapshot, guard: Guard | None) -> Iterator[Check]:
    from staygpu_exporter.runtimes.docker.api import DockerApi
    from staygpu_watchdog.remedies.guard.self_check import check_the_guard

    listing, host = snapshot.listing or Listing(), snapshot.host or HostReading()
    own = listing.own
    if not (own and guard and own.platform.name == "docker"):
        yield Check(Mark.WARN, "Loss and guard", "Not tried. That needs staygpu in Docker, with the guard on.")
        return
    probed = [*((seen.container, seen.probe) for seen in snapshot.assessments), (own, None)]
    exposed = [each for each, probe in probed if each.running and is_exposed(each, probe)]
    # After a reload of systemd, the start of any container takes the GPU from those that are not guarded.
    if listing.opted_out or listing.left_out or not all(guarding_of(each, host, guard).holds for each in exposed):
        yield Check(Mark.WARN, "Loss and guard", "Not tried, as that could harm a GPU container that is not guarded.")
        return
    try:
        like = next((each for each in (*exposed, *listing.watched) if each.grant.gives_a_gpu), None)
        for passed, told in check_the_guard(DockerApi(), own, like, guard):
            yield Check({True: Mark.OK, False: Mark.FAIL, None: Mark.WARN}[passed], "Loss and guard", told)
    except SourceError:
        yield Check(Mark.FAIL, "Loss and guard", "Docker or systemd refused a step. `staygpu doctor` may say why.")
