"""Whether one server's models fit on its cards together. Where they do not, loading one evicts another."""

from collections.abc import Sequence

from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.observe.observations import Observations
from staygpu_exporter.observe.room import Room


def room_beside(others: Sequence[Model], room: Room, reserve: int = 0) -> int | None:
    """Ollama makes room by its own estimates of the other models, where those are more than they hold."""
    if room.free is None or any(other.need is None for other in others):
        return None
    return room.free - sum(max((other.need or 0) - reserve - _held_by(other), 0) for other in others)


def _held_by(model: Model) -> int:
    share = 1 if model.claimed_gpu_ratio is None else model.claimed_gpu_ratio
    return int((model.need or 0) * share) if model.vram is None else model.vram


def with_room(models: Sequence[Model], observed: Observations) -> tuple[Model, ...]:
    """Gives the room to the models that missed the GPU, pinned ones first, and marks those that are left over.

    It adds no margin, since models that fitted together before a loss must be found to fit again.
    """
    unplaced = [model for model in models if model.placement is Placement.UNKNOWN]
    missed = [model for model in unplaced if observed.access.was_lost_at(model.loaded_at)]
    missed += [model for model in models if model.missed_the_gpu]
    placed = [model for model in models if model.placement is not Placement.CPU and model not in missed]
    free, left_over = room_beside(placed, observed.room, observed.container.engine.reserve), list[Model]()
    if free is None and (size := observed.log.server.run.cards_size):  # other programs are then out of sight
        free = size - sum(model.need or 0 for model in placed)
    pins_at_stake = any(model.pinned for model in placed)
    for model in sorted(missed, key=lambda model: not model.pinned):
        if free is None or model.need is None:
            fits = not pins_at_stake
        else:
            fits = not placed or observed.room.needed_for(model.need, margin=1) <= free
            free -= model.need * fits
        (placed if fits else left_over).append(model)
    return tuple(replace(model, lacks_room=True) if model in left_over else model for model in models)
