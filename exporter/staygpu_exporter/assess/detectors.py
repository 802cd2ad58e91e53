"""Each detector looks at what was observed, and yields the faults that it finds.

Where two find the same cause, the earlier one in DETECTORS is shown.
"""

from collections.abc import Callable, Iterator, Sequence

from staygpu_exporter.assess import deaths, hangs, hints
from staygpu_exporter.assess.broken_driver import broken_driver
from staygpu_exporter.assess.crowding import crowded_out
from staygpu_exporter.assess.view import View
from staygpu_exporter.interpret.log_faults import fault_of
from staygpu_exporter.model.fault import Advice, Cause, Fault, Remedy
from staygpu_exporter.model.readings import Access
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU, Placement, State

_FAULTS_LAST = 15 * 60


def _names(models: Sequence[Model]) -> tuple[str, ...]:
    return tuple(model.name for model in models)


def _lost_access(view: View) -> Iterator[Fault]:
    observed, probe = view.observed, view.observed.access.probe
    if view.lost:
        fault = observed.logged_loss or fault_of(Cause.GPU_ACCESS_LOST)
        proof = probe.detail if probe and probe.access is Access.DENIED else None
        state = State.FALLBACK if view.fallen or observed.logged_fallback else State.AT_RISK
        yield replace(fault, proof=proof, evidence=proof or fault.evidence, models=_names(view.fallen), state=state)


def _left_behind_by_a_loss(view: View) -> Iterator[Fault]:
    """Access is back, but a server never moves a loaded model, and searches for GPUs only at its start."""
    restored_at, log = view.observed.access.restored_at, view.observed.log
    gpuless = log.server.run.gpuless
    if not restored_at or (gpuless and gpuless.cause is not Cause.GPU_ACCESS_LOST):
        return
    names = _names([model for model in view.fallen if model.began_at <= restored_at])
    started_without = bool(gpuless) and log.first_discovery.found_no_card
    if names or started_without:
        proof = "the container could not open its GPU earlier, and can now"
        remedy = Remedy.RESTART if started_without else Remedy.MOVE_BACK
        state = State.FALLBACK if names else State.AT_RISK
        yield Fault(cause=Cause.GPU_ACCESS_LOST, remedy=remedy, models=names, proof=proof, state=state)


def _left_behind_by_an_unseen_loss(view: View) -> Iterator[Fault]:
    """No probe was denied, so this is worth one move and no restart. If that move fails, the cause is another."""
    if models := [model for model in view.fallen if _suggests_an_unseen_loss(model, view)]:
        proof = "the server claims the GPU for it, its runner holds no VRAM, and the container can open the GPU"
        fault = Fault(cause=Cause.GPU_ACCESS_LOST, remedy=Remedy.MOVE_BACK, state=State.FALLBACK, never_restart=True)
        yield replace(fault, models=_names(models), proof=proof)


def _suggests_an_unseen_loss(model: Model, view: View) -> bool:
    observed, failed_move_at = view.observed, view.observed.watchdog.failed_move_at
    opens = (observed.access.opened_at > model.loaded_at or observed.watchdog.guarded) and not observed.access.failed
    has_another_cause = observed.log.server.run.gpuless or view.host.driver_fault or model.cause is Cause.NO_GPU
    outlasted_a_move = observed.started_at < failed_move_at <= model.loaded_at
    return bool(model.claimed_gpu_ratio and model.vram == 0 and opens and not (has_another_cause or outlasted_a_move))


def _started_without_a_card(view: View) -> Iterator[Fault]:
    observed, log = view.observed, view.observed.log
    if not (gpuless := log.server.run.gpuless) or any(each.vram and each.placement in ON_GPU for each in view.models):
        return
    if gpuless.cause is Cause.GPU_ACCESS_LOST:  # the server searches for GPUs only at its start
        found_none = fault_of(Cause.NO_GPU, cure=Advice.DENIED_AT_START)
        gpuless = replace(found_none, detail=gpuless.detail, evidence=gpuless.evidence, worth_a_restart=True)
    gpuless = replace(gpuless, models=_names(view.missed))
    may_pass = gpuless.cause in (Cause.NO_GPU, Cause.DRIVER_FAULT, Cause.DRIVER_MISMATCH)
    uses_a_card = any(model.vram or model.claimed_gpu_ratio for model in view.models)
    is_genuine = log.first_discovery.found_no_card and not uses_a_card and not log.server.cpu_only
    if not (may_pass and is_genuine and observed.container.wants_gpu):
        yield gpuless
    elif observed.watchdog.trial_found_a_card:
        too_early, proof = fault_of(Cause.STARTED_BEFORE_DRIVER), "a trial of the same server has found the card"
        yield replace(too_early, evidence=gpuless.evidence, models=gpuless.models, proof=proof)
    else:
        worth_a_restart = gpuless.worth_a_restart or (gpuless.cause is Cause.NO_GPU and bool(view.host.gpus))
        yield replace(gpuless, awaits_a_trial=True, worth_a_restart=worth_a_restart)


def _logged_faults(view: View) -> Iterator[Fault]:
    """One lasts while its runner does, and 15 minutes more. A newer runner on the GPU ends it."""
    observed, faults, logged_at = view.observed, view.observed.log.server.run.faults, view.observed.log.fault_at
    loaded = (model for model in view.models if model.key and model.key in faults and not model.is_settling)
    slowed = [model for model in loaded if model.logged or model.loaded_at <= logged_at[model.key]]
    is_unasked = observed.container.engine.api and not (observed.served.at or observed.served.problem)
    for key, fault in reversed(faults.items()):
        seen_at = max(logged_at[key], observed.served.gone_after.get(key, 0) if key else 0)
        (started_at, read_at), load = view.last_on_gpu.get(key, (0, 0)), observed.log.server.run.loads.get(key)
        is_about_its_place = load and load.cause is fault.cause and load.placement is not Placement.FAILED
        if (read_at if is_about_its_place else started_at) >= logged_at[key]:  # NVML has disproved the former
            continue
        if deaths.is_from_a_known_kill(fault, logged_at[key], view):
            continue
        if any(model.key == key for model in slowed):
            yield replace(fault, models=_names([model for model in slowed if faults[model.key].cause is fault.cause]))
        elif is_unasked or view.now - seen_at <= _FAULTS_LAST:
            yield _as_it_stands(fault, key, view)


def _as_it_stands(fault: Fault, key: str | None, view: View) -> Fault:
    """For a model that is not loaded. Advice to free the card is out of date once that has happened."""
    load = view.observed.log.server.run.loads.get(key)
    if fault.particular is Advice.CARD_IS_HELD and load and load.need and view.observed.room.free_since(load.need):
        return replace(fault, detail="There is room again, so the next load will fit.", particular=Advice.NONE)
    return fault


def _missed_for_another_reason(view: View) -> Iterator[Fault]:
    """For a model on the CPU that no loss explains, once each source has been asked about it."""
    observed, access = view.observed, view.observed.access
    if view.lost or (observed.logged_loss and observed.settings.probe_interval):
        return
    for model in view.fallen:
        awaits_a_probe = observed.settings.probe_interval and access.probe and access.probe.at < model.loaded_at
        awaits_nvml = model.vram is None and observed.runners.at < observed.log.changed_at
        if awaits_a_probe or awaits_nvml or (model.is_listed and observed.served.at < model.loaded_at):
            continue
        if model.began_at <= access.restored_at > 0 or _suggests_an_unseen_loss(model, view):
            continue
        if model.cause is Cause.GPU_ACCESS_LOST and access.probe:
            detail = f"CUDA found no device for {model.name}, although the container can open the GPU."
            yield Fault(cause=Cause.DRIVER_FAULT, detail=detail, models=(model.name,))
        elif model.vram == 0:
            cause = Cause.VRAM_EXHAUSTED if observed.room.has_lacked(model.need or 0, model.loaded_at) else Cause.NO_GPU
            yield Fault(cause=cause, detail=f"The process that runs {model.name} holds no VRAM.", models=(model.name,))


DETECTORS: tuple[Callable[[View], Iterator[Fault]], ...] = (
    hangs.stuck,
    hangs.stuck_by_its_own_counters,
    _lost_access,
    _left_behind_by_a_loss,
    _left_behind_by_an_unseen_loss,
    broken_driver,
    deaths.exited,
    deaths.ended_in_its_container,
    deaths.out_of_ram,
    hangs.leaked,
    _started_without_a_card,
    crowded_out,
    _logged_faults,
    _missed_for_another_reason,
    hints.thrashing,
)
OF_A_STOPPED_CONTAINER = (deaths.failed_to_start, deaths.exited, deaths.out_of_ram)
