"""When to probe a container and when to ask its API. Both cost the host something, so each needs a reason."""

from staygpu_exporter.clock import has_passed
from staygpu_exporter.explain.exposure import hooked_nodes
from staygpu_exporter.model.grant import CONTROL_NODE
from staygpu_exporter.model.readings import Access
from staygpu_exporter.observe.observations import SILENT_LOAD, Observations

GUARDED_SLOWDOWN = 20  # a guarded container is probed this many times less often

_LEAST_GAP = 1.0  # so that a flood of forged lines is no flood of probes
_UNSETTLED_GAP = 15.0
_API_IDLE_GAP = 60.0  # each poll adds a line to the server's log
_API_BUSY_GAP = 10.0


def probe_is_due(observed: Observations, last_at: float | None, changed_at: float, interval: float, now: float) -> bool:
    """`changed_at` is the last time that something happened which can take the GPU away."""
    if not (observed.container.wants_gpu and observed.backlog_read and has_passed(_LEAST_GAP, last_at, now)):
        return False
    if observed.suspicions != observed.suspicions_probed:
        return True
    if interval:
        changed = last_at is not None and last_at < max(changed_at, observed.models_changed_at) <= now
        return changed or has_passed(interval, last_at, now)
    return bool(observed.denied or observed.logged_loss) and has_passed(_UNSETTLED_GAP, last_at, now)


def needs_every_node(observed: Observations) -> bool:
    """Whether a routine probe must open the cards. Usually a loss takes the control nodes too, and those suffice."""
    probe, grant = observed.probe, observed.container.grant
    if probe is None or probe.access is not Access.OPEN or observed.suspicions != observed.suspicions_probed:
        return True
    unnamed = (hooked_nodes(grant, probe) or frozenset()) - grant.named
    return bool(unnamed) and (CONTROL_NODE not in unnamed or bool(grant.cgroup_rules))


def api_is_due(observed: Observations, last_at: float | None, changed_at: float, now: float) -> bool:
    """`changed_at` is the last time that a runner came or went."""
    if not (observed.container.engine.api and observed.backlog_read and has_passed(_LEAST_GAP / 2, last_at, now)):
        return False
    if last_at is None or last_at < max(changed_at, observed.models_changed_at) <= now:
        return True
    # After a loss each request may bring the model's expiry forward, and its unload is the moment to act.
    after_a_request = _LEAST_GAP if observed.denied else _API_BUSY_GAP
    gaps = [after_a_request if observed.last_request_at > last_at else _API_IDLE_GAP]
    if observed.is_loading(now) and now - observed.loading_seen_at > SILENT_LOAD:
        gaps.append(SILENT_LOAD)
    if observed.awaits_its_listing(now):
        gaps.append(_LEAST_GAP)
    if observed.api_failures:
        gaps.append(min(2 ** min(observed.api_failures - 2, 5), 30))
    for model in observed.served or ():
        if model.expires_at is not None:
            left = model.expires_at - last_at  # past its expiry, a model is busy or about to go
            gaps.append(left + 0.5 if left > 0 else min(max(-left, 1), 15))
    return has_passed(min(gaps), last_at, now)
