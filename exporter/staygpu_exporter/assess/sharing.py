"""Whether one server's models fit on its cards together. Where they do not, loading one evicts another."""

from collections.abc import Sequence

from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.value import replace
from staygpu_exporter.model.vocabulary import ON_GPU
from staygpu_exporter.observe.room import Room


def room_beside(others: Sequence[Model], room: Room) -> int | None:
    """Ollama makes room by its own estimates of the other models, where those are more than they hold."""
    if room.free is None or any(other.need is None for other in others):
        return None
    return room.free - sum(max((other.need or 0) - other.vram, 0) for other in others if other.vram is not None)


def with_room(models: Sequence[Model], room: Room) -> tuple[Model, ...]:
    """Gives the room to the models that missed the GPU, pinned ones first, and marks those that are left over."""
    placed, left_over = [model for model in models if model.placement in ON_GPU], list[Model]()
    free = room_beside(placed, room)
    for model in sorted((model for model in models if model.missed_the_gpu), key=lambda model: not model.pinned):
        if free is None or model.need is None:
            fits = not any(other.pinned for other in placed)
        else:
            fits = not placed or room.needed_for(model.need) <= free
            free -= model.need * fits
        (placed if fits else left_over).append(model)
    return tuple(replace(model, lacks_room=True) if model in left_over else model for model in models)
