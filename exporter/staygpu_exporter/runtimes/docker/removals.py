"""The deaths of servers that have --rm. Docker removes them at once, so no container is left to show the end."""

from collections.abc import Iterable

from staygpu_exporter.model.container import Container
from staygpu_exporter.runtimes.docker.endings import Endings

_KEPT_FOR, _MOST_KEPT = 600, 20
_EVENTS_COME_WITHIN = 10
_LEAST_LIFE = 60  # a shorter run is likely a try by hand, whose owner saw it end


class Removals:
    def __init__(self, endings: Endings) -> None:
        self._endings = endings
        self._listed: dict[str, Container] = {}
        self._gone: list[tuple[float, Container]] = []

    def dead(self, removable: Iterable[Container], now: float) -> tuple[Container, ...]:
        """Takes those of each listing. `now` is monotonic."""
        before, self._listed = self._listed, {each.id: each for each in removable if each.names_its_server}
        gone = (*self._gone, *((now, each) for key, each in before.items() if key not in self._listed))
        recent = [(at, self._endings.added_to(each)) for at, each in gone if now - at < _EVENTS_COME_WITHIN]
        settled = [(at, each) for at, each in gone if _EVENTS_COME_WITHIN <= now - at < _KEPT_FOR and _has_died(each)]
        self._gone = [*settled[-_MOST_KEPT:], *recent]
        return tuple(each for _, each in self._gone[-_MOST_KEPT:] if _has_died(each))


def _has_died(container: Container) -> bool:
    was_asked_to = container.stop_asked_at > container.started_at
    has_served = container.exits and 0 < container.started_at <= container.exits[-1].at - _LEAST_LIFE
    return bool(has_served) and not was_asked_to
