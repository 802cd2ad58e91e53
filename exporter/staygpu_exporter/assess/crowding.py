"""Detects a model that other holders of VRAM pushed off the card, and sees when the room is back."""

from collections.abc import Iterator

from staygpu_exporter.assess.sharing import room_beside
from staygpu_exporter.assess.view import View
from staygpu_exporter.interpret.log_faults import fault_of
from staygpu_exporter.model.fault import Advice, Cause, Fault, Remedy
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU, Placement
from staygpu_exporter.text import size_text


def crowded_out(view: View) -> Iterator[Fault]:
    stranded = [model for model in view.models if _is_stranded(model, view)]
    if view.lost or not stranded:
        return
    for model in sorted(stranded, key=lambda model: not model.pinned):
        if fault := _with_room(model, view):
            yield fault
    if held_back := [model for model in stranded if model.placement is Placement.PARTIAL and model.cause is None]:
        detail = f"{held_back[0].name} needs {size_text(held_back[0].need or 0)}, and is only partly on the GPU."
        fault = fault_of(Cause.VRAM_EXHAUSTED, detail=detail, cure=Advice.CARD_IS_HELD)
        yield replace(fault, models=tuple(model.name for model in held_back))


def _is_stranded(model: Model, view: View) -> bool:
    """The log can be forged, so the server's API or NVML must agree that some of the model is off the card."""
    if not (model.need and model.meant_for_the_gpu) or model.is_as_wished or model.too_large:
        return False
    room, claim = view.observed.room, model.claimed_gpu_ratio
    if model.wish_unknown:
        return room.has_lacked(room.needed_for(model.need) - (model.vram or 0), model.loaded_at)
    is_confirmed = claim < 1 if claim is not None else model.vram is not None and model.vram < model.need
    lacked_vram = model.cause in (Cause.VRAM_EXHAUSTED, Cause.CONTEXT_TOO_LARGE)
    return is_confirmed and (model.placement is Placement.PARTIAL or (model.placement is Placement.CPU and lacked_vram))


def _with_room(model: Model, view: View) -> Fault | None:
    room, need = view.observed.room, model.need or 0
    others = [other for other in view.models if other is not model and other.placement in ON_GPU]
    if room.free is None or (free := room_beside(others, room)) is None:
        return None
    offset = free + (model.vram or 0) - room.free
    if (since := room.free_since(room.needed_for(need) - offset)) is None:
        return None
    proof = f"the card has {size_text(room.free + offset)} of room, and the model needs {size_text(need)}"
    fault = Fault(cause=Cause.VRAM_EXHAUSTED, detail=f"There is room for {model.name} again.", models=(model.name,))
    if model.wish_unknown:  # a move would undo a split that a client may have asked for
        return replace(fault, particular=Advice.RELOAD_BY_HAND, evidence=proof)
    fault = replace(fault, particular=Advice.NONE, remedy=Remedy.MOVE_BACK, proof=proof)
    return replace(fault, room=room.free + offset, room_since=max(since, model.loaded_at))
