"""Each detector looks at what was observed, and yields the faults that it finds. `run` and `diagnose` share them.

Where two find the same cause, the earlier one in DETECTORS is shown.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from staygpu_exporter.assess.crowding import crowded_out
from staygpu_exporter.assess.view import View
from staygpu_exporter.clock import has_passed
from staygpu_exporter.interpret.log_faults import fault_of
from staygpu_exporter.model.fault import Advice, Cause, Fault, Remedy
from staygpu_exporter.model.readings import Access
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.observe.observations import Observations

_FAULTS_LAST = 15 * 60
_PROBE_WITHIN = 3


def _lost_access(view: View) -> Iterator[Fault]:
    observed, probe = view.observed, view.observed.probe
    if view.lost:
        fault = observed.logged_loss or fault_of(Cause.GPU_ACCESS_LOST)
        proof = probe.detail if probe and probe.access is Access.DENIED else None
        yield replace(
            fault,
            proof=proof,
            evidence=proof or fault.evidence,
            advice=view.exposure.permanent_fix or "",
            models=tuple(model.name for model in view.fallen),
            state=State.FALLBACK if view.fallen or observed.logged_fallback else State.AT_RISK,
        )


def _left_behind_by_a_loss(view: View) -> Iterator[Fault]:
    """Access is back, but a server never moves a loaded model, and searches for GPUs only at its start."""
    restored_at, gpuless = view.observed.restored_at, view.observed.log.run.gpuless
    if restored_at is None or (gpuless and gpuless.cause is not Cause.GPU_ACCESS_LOST):
        return
    names = tuple(model.name for model in view.fallen if model.loaded_at <= restored_at)
    started_without = bool(gpuless) and view.observed.first_discovery.found_no_card
    if names or started_without:
        proof = "the container could not open its GPU earlier, and can now"
        yield Fault(
            cause=Cause.GPU_ACCESS_LOST,
            advice=view.exposure.permanent_fix or "",
            remedy=Remedy.RESTART if started_without else Remedy.MOVE_BACK,
            models=names,
            proof=proof,
            evidence=proof,
            state=State.FALLBACK if names else State.AT_RISK,
        )


def _broken_driver(view: View) -> Iterator[Fault]:
    if view.host.driver_fault and view.observed.container.wants_gpu:
        yield replace(fault_of(view.host.driver_fault), evidence=view.host.problem or "", proof=view.host.problem)
    if (probe := view.observed.probe) and probe.access is Access.BROKEN:
        fault = fault_of(Cause.DRIVER_FAULT, detail=f"In the container, {probe.detail}.")
        yield replace(fault, evidence=probe.detail, proof=probe.detail)


def _started_without_a_card(view: View) -> Iterator[Fault]:
    observed, gpuless = view.observed, view.observed.log.run.gpuless
    if not gpuless:
        return
    if gpuless.cause is Cause.GPU_ACCESS_LOST:  # the server searches for GPUs only at its start
        gpuless = replace(
            gpuless, cause=Cause.NO_GPU, particular=Advice.DENIED_AT_START, remedy=None, worth_a_restart=True
        )
    gpuless = replace(gpuless, models=tuple(model.name for model in view.missed))
    may_pass = gpuless.cause in (Cause.NO_GPU, Cause.DRIVER_FAULT, Cause.DRIVER_MISMATCH)
    uses_a_card = any(model.vram or model.claimed_gpu_ratio for model in view.models)
    is_genuine = observed.first_discovery.found_no_card and not uses_a_card and not observed.log.cpu_only
    if not (may_pass and is_genuine and observed.container.wants_gpu):
        yield gpuless
    elif observed.trial_found_a_card:
        proof = "a trial of the same server has found the card"
        yield replace(
            fault_of(Cause.STARTED_BEFORE_DRIVER), evidence=gpuless.evidence, models=gpuless.models, proof=proof
        )
    else:
        worth_a_restart = gpuless.worth_a_restart or (gpuless.cause is Cause.NO_GPU and bool(view.host.gpus))
        yield replace(gpuless, awaits_a_trial=True, worth_a_restart=worth_a_restart)


def _logged_faults(view: View) -> Iterator[Fault]:
    """A logged fault is active while its model is loaded, or the API has not yet answered, and 15 minutes more."""
    observed = view.observed
    loaded = {model.key: model.name for model in observed.served or () if model.key}
    unasked = observed.served is None and not observed.api_problem and observed.container.engine.api
    faults = observed.log.run.faults
    for key, fault in reversed(faults.items()):
        if unasked or key in loaded or view.now - observed.fault_seen_at.get(key, view.now) <= _FAULTS_LAST:
            names = (name for other, name in loaded.items() if other in faults and faults[other].cause is fault.cause)
            yield replace(_as_it_stands(fault, key, observed) if key not in loaded else fault, models=tuple(names))


def _as_it_stands(fault: Fault, key: str | None, observed: Observations) -> Fault:
    """For a model that is not loaded. Advice to free the card is out of date once that has happened."""
    load = observed.log.run.loads.get(key)
    if fault.particular is Advice.CARD_IS_HELD and load and load.need and observed.free.since(load.need):
        return replace(fault, detail="There is room again, so the next load will fit.", particular=Advice.NONE)
    return fault


def _no_device_behind_an_open_node(view: View) -> Iterator[Fault]:
    if view.observed.probe and not view.observed.logged_loss:
        for model in (model for model in view.unexplained if model.cause is Cause.GPU_ACCESS_LOST):
            detail = f"CUDA found no device for {model.name}, although the container can open the GPU."
            yield replace(fault_of(Cause.DRIVER_FAULT, detail=detail), models=(model.name,))


def _runner_without_vram(view: View) -> Iterator[Fault]:
    probe, since = view.observed.probe, view.observed.bare_runner_at
    if probe and since and probe.at < since and not has_passed(_PROBE_WITHIN, since, view.now):
        return  # the probe that is on its way may show a loss
    free = [gpu.memory_free for gpu in view.host.gpus if gpu.memory_free is not None]
    for model in (model for model in view.unexplained if model.source == "nvml"):
        no_room = bool(model.size and free and max(free) < model.size)
        detail = f"The process that runs {model.name} holds no VRAM."
        yield replace(fault_of(Cause.VRAM_EXHAUSTED if no_room else Cause.NO_GPU, detail=detail), models=(model.name,))


DETECTORS: tuple[Callable[[View], Iterator[Fault]], ...] = (
    _lost_access,
    _left_behind_by_a_loss,
    _broken_driver,
    _started_without_a_card,
    crowded_out,
    _logged_faults,
    _no_device_behind_an_open_node,
    _runner_without_vram,
)
