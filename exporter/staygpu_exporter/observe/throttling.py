"""How often heat or the power supply slowed a container's cards while they worked."""

from collections import deque
from collections.abc import Sequence

from staygpu_exporter.model.readings import Gpu

_LASTS = 3600
_MOST_READINGS = 720


class Throttling:
    def __init__(self) -> None:
        self.under_load: deque[tuple[float, Gpu]] = deque(maxlen=_MOST_READINGS)

    def add(self, held: Sequence[Gpu], at: float) -> None:
        """`held` are the cards on which the container has VRAM."""
        self.under_load += ((at, card) for card in held if card.is_under_load)
        while self.under_load and at - self.under_load[0][0] > _LASTS:
            self.under_load.popleft()
