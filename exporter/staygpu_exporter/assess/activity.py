"""Whether a server is working. Ollama has no API for running requests, so its counters have to tell."""

from staygpu_exporter.clock import has_passed
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.readings import HostReading, Usage
from staygpu_exporter.model.snapshot import Activity
from staygpu_exporter.observe.observations import Observations

_SAMPLE_LASTS, _GENERIC_SAMPLE_LASTS = 1.5, 6
_PULL_LASTS = 3600  # if its end is never logged; a download that is still running shows in the samples
_EVICTION_LASTS = 7  # Ollama holds a request that evicts a model for up to five seconds, until the VRAM is free
_BUSY_CORES = 0.05
_REQUEST_BYTES = 1000  # the smallest request puts 1.5 kB between the server and its runner
DOWNLOAD_BYTES_A_SECOND = 100_000
_GENERIC_BYTES_A_SECOND = 10_000
_GENERIC_QUIET_SECONDS = 20
_BUSY_CARD = 0.05


def why_busy(before: Usage, after: Usage, seconds: float, container: Container) -> str | None:
    cpu = sum(used - before.cpu_seconds.get(pid, 0) for pid, used in after.cpu_seconds.items())
    received, sent = after.received_bytes - before.received_bytes, after.sent_bytes - before.sent_bytes
    if cpu > _BUSY_CORES * seconds:
        return "it is computing"
    if not container.engine.api:  # on a shared network, other programs' traffic counts too
        return "it is using the network" if received + sent > _GENERIC_BYTES_A_SECOND * seconds else None
    if container.own_network and after.loopback_bytes - before.loopback_bytes > _REQUEST_BYTES:
        return "it is talking to a runner"
    if container.own_network and is_receiving(before, after, seconds):
        return "it is receiving data"
    return None


def is_receiving(before: Usage, after: Usage, seconds: float) -> bool:
    received = after.received_bytes + after.loopback_bytes - before.received_bytes - before.loopback_bytes
    return received > DOWNLOAD_BYTES_A_SECOND * seconds


def activity_of(observed: Observations, host: HostReading, now: float) -> Activity:
    container, served, sampled = observed.container, observed.served, observed.sampled
    if not container.engine.api:
        return _generic_activity(observed, host, now)
    if served is not None:
        holds_model, permanent = bool(served), any(model.permanent for model in served)
    else:
        holds_model = host.runners.get(container.id) != ()
        permanent = not container.engine.reloads_models
    last_request_at = max(observed.last_request_at, observed.first_seen_at if observed.log_problem else 0)

    fresh = sampled is not None and 0 <= now - sampled.at < _SAMPLE_LASTS
    busy = None
    if observed.is_loading(now):
        busy = "it is loading a model"
    elif observed.pull_began_at is not None and now - observed.pull_began_at < _PULL_LASTS:
        busy = "it is pulling a model"
    elif not all(has_passed(_EVICTION_LASTS, at, now) for at in (observed.unloaded_at, observed.load_failed_at)):
        busy = "a request may be waiting for a model that was just unloaded"
    elif sampled and fresh:
        overdue = any(model.busy or (model.expires_at or now) < observed.served_at for model in served or ())
        busy = sampled.busy or ("it has a request open" if overdue else None)
        if not busy and observed.last_request_at > sampled.since:
            busy = "it is answering requests"
        if not busy and sampled.problem and holds_model:
            busy = f"it may be working ({sampled.problem})"
    return Activity(
        busy=busy,
        quiet=fresh and not busy,
        holds_model=holds_model,
        permanent=permanent,
        last_request_at=last_request_at,
        measured_at=sampled.at if sampled else 0,
        is_stale=sampled is observed.last_assessed_sample,
    )


def _generic_activity(observed: Observations, host: HostReading, now: float) -> Activity:
    """With no API to ask, its CPU, its network and any card that it holds must all stay quiet for a while."""
    sampled, container = observed.sampled, observed.container
    if sampled is None or has_passed(_GENERIC_SAMPLE_LASTS, sampled.at, now):
        return Activity()
    in_view = container.id in host.runners
    held = [gpu for gpu in host.gpus if not in_view or host.holders.get((container.id, gpu.uuid))]
    busy = sampled.busy or (sampled.problem and f"it may be working ({sampled.problem})") or None
    if not busy and any((gpu.utilization or 0) > _BUSY_CARD for gpu in held):
        busy = "its GPU is working"
    if not busy and sampled.at - (observed.quiet_since or sampled.at) < _GENERIC_QUIET_SECONDS:
        busy = f"it has not yet been quiet for {_GENERIC_QUIET_SECONDS} seconds"
    is_stale = sampled is observed.last_assessed_sample
    return Activity(busy=busy, quiet=not busy, measured_at=sampled.at, is_stale=is_stale)
