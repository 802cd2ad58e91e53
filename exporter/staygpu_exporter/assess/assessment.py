"""From a run's observations to its state and its faults."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from staygpu_exporter.assess.activity import activity_of
from staygpu_exporter.assess.detectors import DETECTORS
from staygpu_exporter.assess.placement import place_models
from staygpu_exporter.assess.view import View
from staygpu_exporter.explain.advice import tailor
from staygpu_exporter.explain.exposure import exposure_of
from staygpu_exporter.model.fault import CARD_UNUSABLE, Cause, Fault
from staygpu_exporter.model.readings import Access, HostReading
from staygpu_exporter.model.snapshot import Assessment, Model
from staygpu_exporter.model.vocabulary import ON_GPU, WORST_FIRST, Placement, State
from staygpu_exporter.observe.observations import Observations
from staygpu_exporter.text import size_text

_LOG_LAG = 2  # by then a server that answers has logged what its search for GPUs found
_STARTUP = 100


def assess(observed: Observations, host: HostReading, holders: Mapping[str, int], now: float) -> Assessment:
    """`holders` has the VRAM of each container by name."""
    container = observed.container
    if not container.running or not observed.backlog_read:
        state = State.UNKNOWN if container.running else State.DOWN
        return Assessment(container=container, state=state, complete=container.stopped_at is not None)

    models, exposure = place_models(observed, host, now), exposure_of(container, observed.probe)
    view = View(observed=observed, host=host, models=models, exposure=exposure, now=now)
    faults: dict[Cause, Fault] = {}
    for fault in (fault for detect in DETECTORS for fault in detect(view) if _matters(fault, view, faults)):
        faults.setdefault(fault.cause, _with_names(tailor(fault, observed.log.installation), container.name, holders))
    states = (*(fault.state for fault in faults.values()), State.UNKNOWN if _is_blind(view) else State.OK)
    return Assessment(
        container=container,
        state=min(states, key=WORST_FIRST.index),
        complete=bool(host.at),
        faults=tuple(faults.values()),
        models=view.models,
        models_at=observed.served_at,
        requests_on_cpu=observed.requests_on_cpu,
        probe=observed.probe,
        exposure=exposure,
        lost_at=(observed.first_denied_at or now) if view.lost else None,
        was_updated=observed.was_updated,
        expects_gpu=observed.expects_gpu,
        has_gpu=False if view.lost else _has_gpu(observed, view.models, now),
        activity=activity_of(observed, host, now),
        version=observed.log.version,
        sources=dict(_sources(observed)),
    )


def _matters(fault: Fault, view: View, earlier: Mapping[Cause, Fault]) -> bool:
    """Drops faults of the card where no GPU was requested, and `no_gpu` where an earlier fault explains it."""
    about_the_card = fault.cause in CARD_UNUSABLE or fault.cause in (Cause.VRAM_EXHAUSTED, Cause.CONTEXT_TOO_LARGE)
    explained = fault.cause is Cause.NO_GPU and bool(
        {Cause.GPU_ACCESS_LOST, Cause.STARTED_BEFORE_DRIVER} & earlier.keys()
    )
    return (view.observed.expects_gpu or not about_the_card) and not explained


def _is_blind(view: View) -> bool:
    observed, probe = view.observed, view.observed.probe
    answer_is_coming = observed.is_loading(view.now) or view.host.at < observed.models_changed_at
    unplaced = any(model.placement is Placement.UNKNOWN or model.unexplained for model in view.models)
    no_log = observed.log_problem or not observed.container.engine.logs_loads
    no_probe = probe is None or probe.access is Access.CANNOT_TELL
    return observed.expects_gpu and bool((unplaced and not answer_is_coming) or (no_log and no_probe))


def _with_names(found: Fault, name: str, holders: Mapping[str, int]) -> Fault:
    found = replace(found, restart_step=found.restart_step.replace("NAME", name))
    others = sorted(((size, holder) for holder, size in holders.items() if holder != name and size), reverse=True)
    if found.cause is not Cause.VRAM_EXHAUSTED or not found.advice or not others:
        return found
    held = ", ".join(f"{holder} holds {size_text(size)}" for size, holder in others[:3])
    return replace(found, held_now=f"Now {held}.")


def _has_gpu(observed: Observations, models: tuple[Model, ...], now: float) -> bool | None:
    """A probe that opens the device counts only once the server has had time to log its own discovery."""
    if observed.log.run.gpuless or (observed.probe and observed.probe.access is Access.BROKEN):
        return False
    if observed.logged_loss:
        return None
    if observed.log.run.had_gpu or any(model.placement in ON_GPU for model in models):
        return True
    answers = observed.api_up_since is not None and now - observed.api_up_since > _LOG_LAG
    settled = answers or not observed.container.engine.api or now - observed.container.started_at > _STARTUP
    return True if settled and observed.probe and observed.probe.access is Access.OPEN else None


def _sources(observed: Observations) -> Iterator[tuple[str, str | None]]:
    if observed.container.engine.logs_loads:
        yield "logs", observed.log_problem
    if observed.api_problem or observed.served is not None:
        yield "api", observed.api_problem
    if probe := observed.probe:
        yield "probe", probe.detail if probe.access is Access.CANNOT_TELL else None
