"""What `staygpu doctor` checks. It looks as the sidecar would, and changes nothing."""

from collections.abc import Iterator
from contextlib import closing
from enum import StrEnum
from pathlib import Path

from staygpu import settings, state_dir
from staygpu.backends import Backends
from staygpu.notify.urls import Destinations, checked
from staygpu.status import wording
from staygpu.status.look import look_once
from staygpu_exporter.engines.catalog import ENGINES
from staygpu_exporter.explain.exposure import ASK_DOCTOR
from staygpu_exporter.host.family import servers_outside_containers
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.fault import CARD_UNUSABLE
from staygpu_exporter.model.readings import Access, HostReading, Listing, Probe
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.model.value import Value
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.storage import DamagedError, NewerFormatError
from staygpu_exporter.text import listed, plain
from staygpu_watchdog.guarding import Guarding
from staygpu_watchdog.policy.permission import needs_the_label
from staygpu_watchdog.policy.restart import why_not_restartable
from staygpu_watchdog.remedies.guard.guards import Guard, why_no_guard
from staygpu_watchdog.store.journal import journal_in

# Only the sidecar's trial container shows whether the server would come back.
_ASK_THE_SIDECAR = "`staygpu status` says what staygpu is doing about it, and whether a restart is safe."


_MEND_FIRST = "Mend the fault above first. While the driver is broken, a container that you create again may not start."


class Mark(StrEnum):
    OK = "ok"
    HINT = "hint"
    WARN = "WARN"  # staygpu works, with less to go on
    FAIL = "FAIL"


class Check(Value):
    mark: Mark
    subject: str
    text: str


def check_all(backends: Backends, runtime_name: str, directory: Path) -> Iterator[tuple[str, list[Check]]]:
    """Checks under headings: the sidecar's, and then each container's."""
    with closing(backends.driver):
        snapshot = look_once(backends)
    listing = snapshot.listing or Listing(problem="it does not answer")
    host = snapshot.host or HostReading(problem="it does not answer", hung=True)
    notifications = _notifications(checked(backends.destinations))
    zone = [Check(Mark.WARN, "Time zone", problem)] if (problem := settings.time_zone_mistake()) else []
    yield (
        "staygpu",
        [*_runtime(listing, runtime_name), *_native_servers(), _nvml(host), _state(directory), *notifications, *zone],
    )
    for seen in snapshot.assessments:
        yield f"Container {seen.container.name}", list(_container(seen, host, backends.guard))


def _runtime(listing: Listing, name: str) -> Iterator[Check]:
    subject = "Docker socket" if name == "docker" else "Kubernetes API"
    if listing.problem:
        yield Check(Mark.FAIL, subject, f"{listing.problem}.")
        return
    yield Check(Mark.OK, subject, "It answers.")
    found = ", ".join(container.name for container in listing.watched)
    yield Check(Mark.FAIL if listing.missing else Mark.OK, "Containers", f"{listing.missing or found}.")
    yield from (Check(Mark.WARN, "Labels", warning) for warning in listing.warnings)
    if listing.left_out:
        yield Check(Mark.WARN, "Left out", wording.left_out(listing.left_out))


def _native_servers() -> Iterator[Check]:
    for name, pid in servers_outside_containers([engine for engine in ENGINES if not engine.is_runner]).items():
        told = f"{name} runs outside any container (pid {pid}), where staygpu does not watch it."
        yield Check(Mark.WARN, "Not in Docker", f"{told} `staygpu diagnose` explains its log all the same.")


def _nvml(host: HostReading) -> Check:
    if host.problem:
        told = f"NVIDIA's management library gives no readings: {host.problem}."
        told += " A very busy host does that too, so try `nvidia-smi`, and run this again." * host.hung
        return Check(Mark.FAIL if host.driver_fault or host.hung else Mark.WARN, "NVML", told)
    cards = ", ".join(gpu.name for gpu in host.gpus)
    return Check(Mark.OK, "NVML", f"NVIDIA's management library sees {cards}, with driver {host.gpus[0].driver}.")


def _state(directory: Path) -> Check:
    try:
        state_dir.try_writing(directory)
        journal_in(directory).read()
    except OSError as error:
        return Check(Mark.FAIL, "State directory", state_dir.unwritable(directory, error))
    except NewerFormatError as error:
        return Check(Mark.FAIL, "State directory", f"{error}.")
    except DamagedError as error:
        return Check(Mark.WARN, "State directory", f"The journal is damaged: {error}. `staygpu run` will set it aside.")
    return Check(Mark.OK, "State directory", f"{plain(directory)} can be written.")


def _notifications(destinations: Destinations) -> Iterator[Check]:
    yield from (Check(Mark.WARN, "Notifications", problem) for problem in destinations.problems)
    if names := listed([destination.name for destination in destinations.usable], 10):
        yield Check(Mark.OK, "Notifications", f"They go to {names}. `staygpu notify-test` sends one.")
    elif not destinations.problems:
        yield Check(Mark.OK, "Notifications", "They are off. Set STAYGPU_NOTIFY to hear of incidents.")


def _container(seen: Assessment, host: HostReading, guard: Guard | None) -> Iterator[Check]:
    container = seen.container
    faults = [Check(Mark.FAIL, "Fault", f"{fault.summary} {fault.advise(_ASK_THE_SIDECAR)}") for fault in seen.faults]
    if not container.running:
        yield from faults
        yield Check(Mark.WARN, "Running", "It is not running, so most checks cannot be made. Start it.")
        return
    yield _processes(container, host)
    if "logs" in seen.sources:
        yield _log(container, seen.sources["logs"])
    if container.engine.api:
        yield _api(seen)
    if seen.probe:
        yield _probe(seen.probe)
    yield from faults
    if seen.stall and not seen.sources.get("api"):
        yield Check(Mark.FAIL, "Progress", f"{seen.stall.text} {_ASK_THE_SIDECAR}")
    explained = {name for fault in seen.faults for name in fault.models}
    for model in seen.models:
        if model.placement is Placement.CPU and not model.cpu_requested:
            yield Check(Mark.WARN if model.wish_unknown else Mark.FAIL, "Model", f"{model.name} runs on the CPU.")
        elif model.placement is Placement.PARTIAL and model.name in explained:
            yield Check(Mark.FAIL, "Model", f"{model.name} runs partly on the CPU.")
    yield from (Check(Mark.HINT, "Hint", f"{hint.summary} {hint.advice}") for hint in seen.hints)
    yield from _restart(seen)
    yield from _exposure(seen, host, guard)


def _processes(container: Container, host: HostReading) -> Check:
    setting = "shareProcessNamespace" if container.platform.name == "kubernetes" else "pid: host"
    if container.id in host.runners:
        return Check(Mark.OK, setting, "Its processes are in view.")
    return Check(
        Mark.WARN,
        setting,
        f"Its processes are not in view, so VRAM has no holder's name, and no hang is proven. Set `{setting}`.",
    )


def _log(container: Container, problem: str | None) -> Check:
    if not problem:
        return Check(Mark.OK, "Log driver", "Its log can be read.")
    fix = " Its log driver must be one that Docker can read, such as `local` or `json-file`."
    mark = Mark.FAIL if container.engine.api else Mark.WARN
    fix *= container.platform.name != "kubernetes"
    return Check(mark, "Log driver", f"Its log cannot be read: {problem}.{fix}")


def _api(seen: Assessment) -> Check:
    if seen.stall and seen.sources.get("api"):
        return Check(Mark.FAIL, "API", f"{seen.stall.text} So it may be stuck. {_ASK_THE_SIDECAR}")
    if problem := seen.sources.get("api", "it is still starting"):
        fix = f"Put staygpu on one of its networks, or set `--api-url {seen.container.name}=URL`."
        return Check(Mark.FAIL, "API", f"It does not answer: {problem}. {fix}")
    return Check(Mark.OK, "API", f"It answers. Loaded: {', '.join(model.name for model in seen.models) or 'no model'}.")


def _probe(probe: Probe) -> Check:
    if probe.access is Access.OPEN:
        return Check(Mark.OK, "Probe", "It can open its GPU.")
    if probe.access is Access.BROKEN:
        return Check(Mark.FAIL, "Probe", f"The driver does not work: {probe.detail}.")
    if probe.access is Access.DENIED:
        return Check(Mark.FAIL, "Probe", f"It has lost its GPU: {probe.detail}.")
    told = f"It cannot check the GPU: {probe.detail}. So a loss gets no restart, unless you set --trust-log."
    return Check(Mark.WARN, "Probe", told)


def _restart(seen: Assessment) -> Iterator[Check]:
    if needs_the_label(seen):
        yield Check(Mark.OK, "Restart", "staygpu never restarts it, unless you give it the label staygpu.mode=restart.")
    elif why := why_not_restartable(seen.container):
        yield Check(Mark.WARN, "Restart", why)


def _exposure(seen: Assessment, host: HostReading, guard: Guard | None) -> Iterator[Check]:
    container, exposure = seen.container, seen.exposure
    if not exposure.verdict:
        how = "--device nvidia.com/gpu=all" if container.platform.name == "podman" else "--gpus all"
        mark = Mark.OK if container.other_gpu else Mark.WARN
        yield Check(mark, "Exposure", f"It has no NVIDIA GPU, and so none to lose. `{how}` gives it one.")
    elif not exposure.is_exposed:
        yield Check(Mark.OK, "Exposure", exposure.verdict)
    else:
        guarding, verdict = guarding_of(container, host, guard), exposure.verdict
        mark = Mark.OK if guarding.holds else Mark.WARN
        yield Check(mark, "Guard", guarding.sentence)
        optional = f"It is guarded, so the fix below is optional. Otherwise it is {verdict[0].lower()}{verdict[1:]}"
        fix = (exposure.permanent_fix or "").removesuffix(ASK_DOCTOR)
        mend_first = None if seen.causes.isdisjoint(CARD_UNUSABLE) else _MEND_FIRST
        parts = [optional if guarding.holds else verdict, mend_first, fix, exposure.steps]
        yield Check(mark, "Exposure", "\n".join(filter(None, parts)))


def guarding_of(container: Container, host: HostReading, guard: Guard | None) -> Guarding:
    problem = why_no_guard(container, enabled=guard is not None)
    if problem or not guard:
        return Guarding(problem=problem)
    try:
        holds = guard(container, host.gpus, apply=False)
    except SourceError as error:
        return Guarding(problem=str(error))
    return Guarding(holds=holds, problem="`staygpu run` guards it, unless that is paused or in observe mode")
