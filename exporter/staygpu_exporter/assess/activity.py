"""Whether a server is working. Ollama has no API for running requests, so its counters have to tell."""

from staygpu_exporter.model.container import Container
from staygpu_exporter.model.readings import HostReading, Usage
from staygpu_exporter.model.snapshot import Activity
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.observe.observations import Observations

_SAMPLE_LASTS, _GENERIC_SAMPLE_LASTS = 1.5, 6
_PULL_LASTS = 3600  # if its end is never logged; a download that is still running shows in the samples
_EVICTION_LASTS = 7  # Ollama holds a request that evicts a model for up to five seconds, until the VRAM is free
_HOLDS_A_REQUEST_FOR = 12  # two such waits can follow one another, with another model's load between them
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
    container, served, sampled, traffic = observed.container, observed.served, observed.sampled, observed.traffic
    if not container.engine.api:
        return _generic_activity(observed, host, now)
    models = list(served.models.values()) if served.is_current(now) else None
    if models is not None:
        holds_model, permanent = bool(models), any(model.served.permanent for model in models)
    else:
        holds_model, permanent = observed.current_runners(now) != (), not container.engine.reloads_models
    # A model's expiry moves after each request, which replaces access lines if the log is unreadable.
    unlogged = (observed.first_seen_at, served.used_at) if observed.log_problem(now) else ()
    latest = observed.log.server.run.latest_load
    # Ollama may go on listing a model whose load failed, and holds requests for it meanwhile.
    failed_at = observed.log.changed_at if latest and latest.placement is Placement.FAILED else 0

    fresh = sampled is not None and now - sampled.at < _SAMPLE_LASTS
    busy = None
    if observed.is_loading(now):
        busy = "it is loading a model"
    elif now - traffic.pull_began_at < _PULL_LASTS:
        busy = "it is pulling a model"
    elif now - max(served.unloaded_at, failed_at) < _EVICTION_LASTS:
        busy = "a request may be waiting for a model that was just unloaded"
    elif sampled and fresh:
        is_open = any(each.served.busy or (each.expires_at or now) < served.at for each in models or ())
        busy = sampled.busy or ("it has a request open" if is_open else None)
        if not busy and traffic.last_request_at > sampled.since:
            busy = "it is answering requests"
        if not busy and any(map(observed.may_be_loading, models or ())):
            busy = "it may be loading a model"
        if not busy and sampled.has_clients and now - observed.changed_at < _HOLDS_A_REQUEST_FOR:
            busy = "a client may be waiting for the VRAM of a model that was unloaded"
        if not busy and sampled.problem and holds_model:
            busy = f"it may be working ({sampled.problem})"
    return Activity(
        busy=busy,
        quiet=fresh and not busy,
        holds_model=holds_model,
        permanent=permanent,
        last_request_at=max([traffic.last_request_at, *unlogged]),
        measured_at=sampled.at if sampled else 0,
        quiet_since=observed.quiet_since or 0,
        has_clients=bool(sampled and sampled.has_clients),
    )


def _generic_activity(observed: Observations, host: HostReading, now: float) -> Activity:
    """With no API to ask, its CPU, its network and any card that it holds must all stay quiet for a while."""
    sampled, container = observed.sampled, observed.container
    if sampled is None or now - sampled.at >= _GENERIC_SAMPLE_LASTS:
        return Activity()
    in_view = container.id in host.runners
    held = [gpu for gpu in host.gpus if not in_view or host.holders.get((container.id, gpu.uuid))]
    busy = sampled.busy or (sampled.problem and f"it may be working ({sampled.problem})") or None
    if not busy and any((gpu.utilization or 0) > _BUSY_CARD for gpu in held):
        busy = "its GPU is working"
    if not busy and sampled.at - (observed.quiet_since or sampled.at) < _GENERIC_QUIET_SECONDS:
        busy = f"it has not yet been quiet for {_GENERIC_QUIET_SECONDS} seconds"
    return Activity(busy=busy, quiet=not busy, measured_at=sampled.at)
