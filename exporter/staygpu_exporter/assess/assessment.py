"""From a run's observations to its state and its faults. `ok` needs no fault and no blind spot."""

from collections.abc import Iterator, Mapping

from staygpu_exporter.assess.activity import activity_of
from staygpu_exporter.assess.detectors import DETECTORS, OF_A_STOPPED_CONTAINER
from staygpu_exporter.assess.exposure import is_exposed
from staygpu_exporter.assess.hangs import stall_of, suspicions
from staygpu_exporter.assess.hints import hints_of
from staygpu_exporter.assess.view import View
from staygpu_exporter.model.fault import OF_THE_CARD, Cause, Fault
from staygpu_exporter.model.snapshot import Assessment, BlindSpot
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU, WORST_FIRST, Placement, State
from staygpu_exporter.observe.observations import GRACE, Observations

_LOG_LAG = 2  # by then a server that answers has logged what its search for GPUs found
_STARTUP = 100


def assess(view: View) -> Assessment:
    observed, access, now = view.observed, view.observed.access, view.now
    faults: dict[Cause, Fault] = {}
    for fault in (fault for detect in DETECTORS for fault in detect(view) if _matters(fault, view, faults)):
        faults[fault.cause] = _joined(faults.get(fault.cause, fault), fault)
    stall = stall_of(view)
    blind_spot = BlindSpot.PROGRESS if stall else next(_blind_spots(view), None) if observed.expects_gpu else None
    states = (*(fault.state for fault in faults.values()), State.UNKNOWN if blind_spot else State.OK)
    return Assessment(
        container=observed.container,
        state=min(states, key=WORST_FIRST.index),
        blind_spot=blind_spot,
        stall=stall,
        checked_at=observed.work.checked_at,
        processes=frozenset(observed.work.parts),
        processes_at=observed.work.at,
        suspected=frozenset(suspicions(view, stall)),
        complete=bool(observed.runners.at) and not view.exits.unread,
        is_settling=_is_settling(view),
        started_at=observed.started_at,
        faults=tuple(faults.values()),
        hints=hints_of(view),
        models=view.models,
        free_vram=observed.room.free,
        models_at=observed.served.at,
        probe=access.probe,
        failed_probe=access.failed,
        lost_at=(access.first_denied_at or now) if view.lost else None,
        was_updated=observed.was_updated,
        expects_gpu=observed.expects_gpu,
        has_gpu=False if view.lost or access.failed else _has_gpu(view),
        activity=activity_of(observed, view.host, now),
        version=observed.log.server.version,
        comes_back_serving=observed.starts_its_server,
        sources=dict(_sources(observed, now)),
    )


def assess_stopped(view: View) -> Assessment:
    """Or paused."""
    container = view.observed.container
    has_ended = container.stopped_at is not None
    faults = tuple(fault for detect in OF_A_STOPPED_CONTAINER if has_ended for fault in detect(view))
    return Assessment(
        container=container,
        state=State.DOWN,
        complete=has_ended and not view.exits.unread,
        faults=faults,
        comes_back_serving=view.observed.starts_its_server,
    )


def _joined(first: Fault, second: Fault) -> Fault:
    """Of one cause. The models of a fault with a remedy are those that it is applied to."""
    if first.remedy or first is second or not second.models:
        return first
    return replace(first, models=tuple(dict.fromkeys(first.models + second.models))) if first.models else second


def _matters(fault: Fault, view: View, earlier: Mapping[Cause, Fault]) -> bool:
    """Drops faults of the card where no GPU was requested, and `no_gpu` where an earlier fault explains it."""
    explained = fault.cause is Cause.NO_GPU and {Cause.GPU_ACCESS_LOST, Cause.STARTED_BEFORE_DRIVER} & earlier.keys()
    return (view.observed.expects_gpu or fault.cause not in OF_THE_CARD) and not explained


def _blind_spots(view: View) -> Iterator[BlindSpot]:
    observed, container, now = view.observed, view.observed.container, view.now
    if container.engine.api and not observed.served.is_current(now) and observed.current_runners(now) is None:
        yield BlindSpot.MODELS
    for model in view.models:
        was_killed = model.runner_has_ended and observed.watchdog.killed_at > model.loaded_at
        if was_killed or not (model.is_as_wished or model.is_settling):
            yield BlindSpot.PLACEMENT if model.placement is Placement.UNKNOWN else BlindSpot.WISH
    was_probed = now - observed.access.opened_at < 2 * observed.settings.probe_interval + GRACE
    cannot_be_probed = observed.access.cannot_tell or not observed.settings.probe_interval
    uses_it = cannot_be_probed and any(model.placement in ON_GPU for model in view.models)
    may_be_lost = container.wants_gpu and is_exposed(container, observed.access.probe)
    if may_be_lost and not (was_probed or uses_it or observed.watchdog.guarded):
        yield BlindSpot.ACCESS


def _is_settling(view: View) -> bool:
    """Something has changed, and a source has yet to be asked about it."""
    observed, served = view.observed, view.observed.served
    changed_at = max(observed.changed_at, observed.access.restored_at)
    poll_is_due = observed.container.engine.api and not served.failures and served.at < changed_at
    is_unread = poll_is_due or observed.runners.at < changed_at or observed.awaits_its_listing(view.now)
    return is_unread or observed.is_loading(view.now) or any(model.is_settling for model in view.models)


def _has_gpu(view: View) -> bool | None:
    """A probe that opens the device counts only once the server has had time to log its own discovery."""
    observed, run, up_since = view.observed, view.observed.log.server.run, view.observed.served.up_since
    if run.gpuless:
        return False
    if observed.logged_loss:
        return None
    if run.had_gpu or any(model.placement in ON_GPU for model in view.models):
        return True
    answers = up_since and view.now - up_since > _LOG_LAG
    settled = answers or not observed.container.engine.api or view.now - observed.started_at > _STARTUP
    return True if settled and observed.access.probe and observed.access.probe.opens else None


def _sources(observed: Observations, now: float) -> Iterator[tuple[str, str | None]]:
    if observed.container.engine.logs_loads:
        yield "logs", observed.log_problem(now)
    if observed.served.problem or observed.served.at:
        yield "api", observed.served.problem
    if probe := observed.access.probe:
        yield "probe", probe.detail if observed.access.cannot_tell else None
