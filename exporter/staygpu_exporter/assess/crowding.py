"""Detects a model that other holders of VRAM pushed off the card, and sees when the room is back."""

from collections.abc import Iterator
from dataclasses import replace

from staygpu_exporter.assess.view import View
from staygpu_exporter.interpret.log_faults import fault_of
from staygpu_exporter.model.fault import Advice, Cause, Fault, Remedy
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.vocabulary import ON_GPU, Placement
from staygpu_exporter.observe.room import MARGIN, cards_of, room_needed
from staygpu_exporter.text import GIB, size_text


def crowded_out(view: View) -> Iterator[Fault]:
    stranded = [model for model in view.models if _is_stranded(model)]
    if view.lost or not stranded:
        return
    for model in sorted(stranded, key=lambda model: not model.pinned):
        if fault := _with_room(model, view):
            yield fault
    if held_back := [model for model in stranded if model.placement is Placement.PARTIAL and model.cause is None]:
        detail = f"{held_back[0].name} needs {size_text(held_back[0].need or 0)}, and is only partly on the GPU."
        fault = fault_of(Cause.VRAM_EXHAUSTED, detail=detail, cure=Advice.CARD_IS_HELD)
        yield replace(fault, models=tuple(model.name for model in held_back))


def _is_stranded(model: Model) -> bool:
    """The log can be forged, so the server's API or NVML must agree that some of the model is off the card."""
    if not (model.need and model.meant_for_the_gpu) or model.too_large or model.layers_requested:
        return False
    claim = model.claimed_gpu_ratio
    is_confirmed = claim < 1 if claim is not None else model.vram is not None and model.vram < model.need
    lacked_vram = model.cause in (Cause.VRAM_EXHAUSTED, Cause.CONTEXT_TOO_LARGE)
    return is_confirmed and (model.placement is Placement.PARTIAL or (model.placement is Placement.CPU and lacked_vram))


def _with_room(model: Model, view: View) -> Fault | None:
    observed, cards = view.observed, cards_of(view.observed.container, view.host)
    total, in_use = sum(gpu.memory_total or 0 for gpu in cards), observed.log.run.cards_size
    if not cards or (in_use and total > in_use * MARGIN + GIB):  # a variable hides some of them from the server
        return None
    # Ollama makes room by its own estimates of the other models, and would evict one if those left too little.
    others = [other for other in view.models if other is not model and other.placement in ON_GPU]
    if any(other.need is None for other in others):
        return None
    promised = sum(max((other.need or 0) - (other.vram or 0), 0) for other in others)
    offset = (model.vram or 0) - promised
    room = sum(gpu.memory_free or 0 for gpu in cards) + offset
    if (since := observed.free.since(room_needed(model.need or 0, cards) - offset)) is None:
        return None
    proof = f"the card has {size_text(room)} of room, and the model needs {size_text(model.need or 0)}"
    return Fault(
        cause=Cause.VRAM_EXHAUSTED,
        detail=f"There is room for {model.name} again.",
        particular=Advice.NONE,
        remedy=Remedy.MOVE_BACK,
        models=(model.name,),
        proof=proof,
        evidence=proof,
        room=room,
        room_since=max(since, model.loaded_at),
    )
