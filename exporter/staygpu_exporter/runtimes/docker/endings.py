"""Who or what ended each container. Only Docker's events tell: `docker kill` and a crash leave the same state."""

import time
from collections import deque

from staygpu_exporter.model.container import Container, Exit, is_a_death
from staygpu_exporter.model.value import Value, replace
from staygpu_exporter.runtimes.docker.answers import Event
from staygpu_exporter.text import NANOSECONDS, integer_in

ACTIONS = ["start", "die", "kill", "stop", "oom", "destroy"]
_ENDING_SIGNALS = ("2", "3", "9", "15")
_MOST_EXITS = 10
_MOST_DESTROYED = 100
_FOLLOWS_WITHIN = 2


class _Ending(Value):
    signalled_at: float | None = None  # in this run, by the monotonic clock
    other_signal_at: float = 0.0  # such as the SIGHUP of a closed terminal, which a server may or may not survive
    exits: tuple[Exit, ...] = ()
    stop_asked_at: float = 0.0
    oom_killed_at: float = 0.0


class Endings:
    """One thread writes it, and others read it."""

    def __init__(self) -> None:
        self._by_id: dict[str, _Ending] = {}
        self._destroyed: deque[str] = deque()

    def note(self, event: Event) -> None:
        key, attributes, at = event.actor.id, event.actor.attributes, event.time_nano / NANOSECONDS or time.time()
        old = self._by_id.get(key, _Ending())
        match event.action:
            case "kill" if attributes.get("signal") in _ENDING_SIGNALS:
                self._by_id[key] = replace(old, signalled_at=time.monotonic(), stop_asked_at=at)
            case "kill":
                self._by_id[key] = replace(old, other_signal_at=at)
            case "die":
                code = integer_in(attributes.get("exitCode", "")) or 0
                is_unasked = old.signalled_at is None and abs(at - old.other_signal_at) > _FOLLOWS_WITHIN
                exits = (*old.exits, Exit(at, code)) if is_unasked and is_a_death(code) else old.exits
                self._by_id[key] = replace(old, signalled_at=None, exits=exits[-_MOST_EXITS:])
            case "stop":  # with a stop signal of the image's own, or on Podman, only this shows that it was asked for
                exits = tuple(each for each in old.exits if at - each.at > _FOLLOWS_WITHIN)
                self._by_id[key] = replace(old, exits=exits, stop_asked_at=at)
            case "oom":
                self._by_id[key] = replace(old, oom_killed_at=at)
            case "start":
                self._by_id[key] = replace(old, signalled_at=None)
            case "destroy":  # with --rm it comes at once, even before the "stop", so the latest are kept
                self._destroyed.append(key)
                if len(self._destroyed) > _MOST_DESTROYED:
                    self._by_id.pop(self._destroyed.popleft(), None)

    def added_to(self, container: Container) -> Container:
        known = self._by_id.get(container.id, _Ending())
        return replace(
            container, exits=known.exits, stop_asked_at=known.stop_asked_at, oom_killed_at=known.oom_killed_at
        )

    def is_being_stopped(self, container: Container) -> bool:
        """Between `docker stop` and the end, Docker still calls a container running."""
        signalled_at = self._by_id.get(container.id, _Ending()).signalled_at
        return signalled_at is not None and time.monotonic() < signalled_at + container.stops_within
