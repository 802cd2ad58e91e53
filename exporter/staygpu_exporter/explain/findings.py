"""Adds to an assessment what its faults need to be told: the advice, the permanent fix, and who holds its cards."""

from collections import Counter

from staygpu_exporter.assess.exposure import uses_cdi
from staygpu_exporter.explain.advice import tailor
from staygpu_exporter.explain.exposure import exposure_of
from staygpu_exporter.model.fault import Advice, Cause, Fault, Remedy
from staygpu_exporter.model.readings import Holders
from staygpu_exporter.model.snapshot import Assessment
from staygpu_exporter.model.value import replace
from staygpu_exporter.observe.observations import Observations
from staygpu_exporter.text import size_text

_MOVE_LASTS = 600


def _after_a_failed_move(fault: Fault, seen: Assessment, failed_at: float) -> Fault:
    """For as long as the model has the runner that this move gave it, or left it."""
    loaded_at = [model.loaded_at for model in seen.models if model.name in fault.models]
    if (
        fault.remedy is not Remedy.MOVE_BACK
        or not seen.started_at < failed_at > max(loaded_at, default=0) - _MOVE_LASTS
    ):
        return fault
    fault = replace(fault, move_has_failed=True)
    if all(at < failed_at for at in loaded_at):
        return replace(fault, particular=Advice.MOVE_COULD_NOT_UNLOAD)
    if fault.cause is Cause.GPU_ACCESS_LOST:
        return replace(fault, particular=Advice.MOVE_FOUND_NO_GPU, worth_a_restart=True)
    return replace(
        fault, detail="It did not fit although the card seemed to have room.", particular=Advice.MOVE_FOUND_NO_ROOM
    )


def explained(seen: Assessment, observed: Observations, holders: Holders) -> Assessment:
    name, exposure = seen.container.name, exposure_of(seen.container, seen.probe)
    if not seen.faults:
        return replace(seen, exposure=exposure)
    cards, held = {gpu.uuid for gpu in observed.room.cards}, Counter[str]()
    for (holder, card), size in holders.items():
        held += {holder: size * (card in cards)}
    others = [f"{holder} holds {size_text(size)}" for holder, size in held.most_common() if holder != name][:3]

    platform, has_cdi = seen.container.platform, bool(observed.room.cards) and uses_cdi(seen.container, seen.probe)
    installation = observed.log.server.installation
    wsl = installation.wsl or platform.wsl
    installation = replace(installation, runtime=platform.name, wsl=wsl, cdi_may_be_stale=has_cdi)

    def told(fault: Fault) -> Fault:
        if fault.cause is Cause.GPU_ACCESS_LOST:
            fault = replace(fault, advice=exposure.permanent_fix or "")
        has_room = fault.particular in (Advice.NONE, Advice.RELOAD_BY_HAND)
        if fault.cause is Cause.VRAM_EXHAUSTED and others and not has_room:
            fault = replace(fault, held_now=f"Now {', '.join(others)}.")
        fault = _after_a_failed_move(fault, seen, observed.watchdog.failed_move_at)
        fault = replace(fault, evidence=fault.evidence or fault.proof or "")
        return tailor(fault, installation, name)

    return replace(seen, faults=tuple(map(told, seen.faults)), exposure=exposure, holders=tuple(held.most_common()))
