"""Remembers the servers that Docker has removed for their --rm, which leaves no container to show how they ended."""

from collections import deque
from collections.abc import Iterable

from staygpu_exporter.model.container import Container

_MOST_REMOVED = 20


class Removals:
    def __init__(self) -> None:
        self._listed: dict[str, Container] = {}
        self.removed: deque[Container] = deque(maxlen=_MOST_REMOVED)  # as they were last listed

    def update(self, removable: Iterable[Container]) -> None:
        before, self._listed = self._listed, {each.id: each for each in removable}
        self.removed.extend(each for key, each in before.items() if key not in self._listed)
