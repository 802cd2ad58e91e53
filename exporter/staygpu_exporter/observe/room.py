"""How much VRAM a container's cards have free, and for how long they have had it."""

from collections.abc import Sequence

from staygpu_exporter.model.container import Container
from staygpu_exporter.model.readings import Gpu, HostReading
from staygpu_exporter.text import GIB

MARGIN = 1.05
_EACH_FURTHER_CARD = GIB  # a server leaves some of every card free, and cannot split a layer
_MOST_LOWS = 256


def cards_of(container: Container, host: HostReading) -> Sequence[Gpu]:
    """Empty where they cannot be told, or do not report their memory."""
    asked = container.grant.cards
    if container.platform.name == "kubernetes" and len(host.gpus) > 1:
        return ()  # the pod's description does not say which card it was given
    cards = [gpu for gpu in host.gpus if asked is None or {str(gpu.index), gpu.uuid} & set(asked)]
    return cards if all(gpu.memory_total and gpu.memory_free is not None for gpu in cards) else ()


def room_needed(need: int, cards: Sequence[Gpu]) -> int:
    """The free VRAM with which a model that needs that much is sure to fit."""
    return int(need * MARGIN) + _EACH_FURTHER_CARD * len(cards[1:])


def capacity(cards: Sequence[Gpu]) -> int:
    """What they would have free if nothing ran on them. The driver keeps some of each card for itself."""
    return sum((gpu.memory_free or 0) + (gpu.memory_used or 0) for gpu in cards)


class FreeHistory:
    """Keeps each reading that no later one has undercut, which is all that `since` needs."""

    def __init__(self) -> None:
        self._lows: list[tuple[float, int]] = []  # times and free bytes, both rising

    def add(self, at: float, free: int) -> None:
        if not self._lows or at < self._lows[-1][0]:  # nothing is known of the time before, or the clock was set back
            self._lows = [(at, -1)]
        while self._lows[-1][1] >= free:
            self._lows.pop()
        self._lows.append((at, free))
        if len(self._lows) > _MOST_LOWS:
            self._lows[:2] = [(self._lows[1][0], -1)]

    def since(self, needed: int) -> float | None:
        """The time from which at least that much has been free. None if it is not free now."""
        if not self._lows or self._lows[-1][1] < max(needed, 0):
            return None
        return next(at for at, free in reversed(self._lows) if free < max(needed, 0))
