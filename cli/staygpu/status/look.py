"""One look at everything, through the same monitor that the sidecar runs."""

from staygpu.backends import Backends
from staygpu_exporter.assess.incidents import Incidents
from staygpu_exporter.clock import Clock
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.monitor import Monitor
from staygpu_exporter.observe.observations import WatchSettings

_PATIENCE = 60


def look_once(backends: Backends) -> Snapshot:
    jobs, deadline = Jobs(clock := Clock()), clock.now() + _PATIENCE
    monitor = Monitor(backends, WatchSettings(interval=1), jobs, Incidents(), None)
    while True:
        jobs.wait(monitor.ask(frozenset()))
        jobs.collect()
        snapshot = monitor.look()
        if _is_settled(snapshot) or clock.now() > deadline:
            return snapshot


def _is_settled(snapshot: Snapshot) -> bool:
    listing, host = snapshot.listing, snapshot.host
    if not (listing and host):
        return False
    is_read = host.at >= max((seen.models_at for seen in snapshot.assessments), default=0)
    return bool(listing.problem) or (is_read and all(map(_is_known, snapshot.assessments)))


def _is_known(seen: Assessment) -> bool:
    container = seen.container
    is_checked = seen.checked_at or not (seen.processes and container.engine.api)
    return not container.running or (
        seen.complete and bool(is_checked) and (container.engine.api is None or "api" in seen.sources)
    )
