"""How much VRAM a container's cards have free, and for how long they have had it."""

from collections.abc import Sequence

from staygpu_exporter.model.container import Container
from staygpu_exporter.model.readings import Gpu
from staygpu_exporter.text import GIB, MIB

_MARGIN = 1.05
_EACH_FURTHER_CARD = GIB  # a server leaves some of every card free, and cannot split a layer
_CUDA_CONTEXT = 300 * MIB  # about what any program takes before it allocates anything
_MOST_LOWS = 256


class Room:
    def __init__(self) -> None:
        self.cards: Sequence[Gpu] = ()  # empty where they cannot be told, or are another vendor's
        self.full_since = 0.0
        self._lows: list[tuple[float, int]] = []  # the minimum of free VRAM since each moment, as a monotonic queue

    def add(self, container: Container, gpus: Sequence[Gpu], size_found: int, at: float) -> None:
        """`size_found` is that of the cards which the server says it has found. A variable can hide some from it."""
        asked = container.grant.cards
        cards = [gpu for gpu in gpus if asked is None or any(map(gpu.is_named, asked))]
        some_are_hidden = size_found and sum(gpu.memory_total or 0 for gpu in cards) > size_found * _MARGIN + GIB
        is_untold = container.platform.name == "kubernetes" and len(gpus) > 1  # by the pod's description
        self.cards = () if not container.wants_gpu or is_untold or some_are_hidden else cards
        is_full = self.free is not None and all((card.memory_free or 0) < _CUDA_CONTEXT for card in self.cards)
        self.full_since = (self.full_since or at) if is_full else 0
        if (free := self.free) is None:
            self._lows = []
            return
        self._lows = [*(low for low in self._lows or [(at, -1)] if low[1] < free), (at, free)]
        if len(self._lows) > _MOST_LOWS:
            self._lows[:2] = [(self._lows[1][0], -1)]

    @property
    def free(self) -> int | None:
        sizes = [gpu.memory_free for gpu in self.cards if gpu.memory_total and gpu.memory_free is not None]
        return sum(sizes) if sizes and len(sizes) == len(self.cards) else None

    @property
    def capacity(self) -> int:
        """What they would have free if nothing ran on them. The driver keeps some of each card for itself."""
        return sum((gpu.memory_free or 0) + (gpu.memory_used or 0) for gpu in self.cards)

    def needed_for(self, need: int, margin: float = _MARGIN) -> int:
        """The free VRAM with which a model that needs that much is sure to fit."""
        return int(need * margin) + _EACH_FURTHER_CARD * len(self.cards[1:])

    def free_since(self, size: int) -> float | None:
        """The time from which at least that much has been free. None if it is not free now."""
        if not self._lows or self._lows[-1][1] < size:
            return None
        return next(at for at, free in reversed(self._lows) if free < max(size, 0))

    def has_lacked(self, size: int, since: float) -> bool:
        return any(at >= since and 0 <= free < size for at, free in self._lows)
