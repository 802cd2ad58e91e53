"""The ends that nobody asked for, under one container name. They outlive its runs."""

from collections.abc import Sequence

from staygpu_exporter.model.container import Container, Exit
from staygpu_exporter.model.readings import LastLines

_MOST_EXITS = 20
_RETRACTED_WITHIN = 2  # Docker says only after the end that it was a `docker stop`
_ASKED_WITHIN = 10


class Exits:
    def __init__(self, known: Sequence[Exit], skew: float) -> None:
        """`known` comes from an earlier sidecar."""
        self.seen_at = {each: each.at - skew for each in known}  # oldest first, in loop time
        self.last_lines: LastLines | None = None
        self._listed_at: dict[Exit, float] = {}
        self._restarting_at = 0.0

    def add(self, container: Container, now: float, skew: float) -> int:
        """Returns how many are new."""
        # Kubernetes takes none back, but forgets one if the kubelet removes that container just as the next starts.
        keeps_all = container.platform.name == "kubernetes"
        earlier = {each: at for each, at in self._listed_at.items() if keeps_all or each in container.exits}
        listed_at = earlier | {each: now for each in container.exits if each not in earlier}
        self._listed_at = dict(list(listed_at.items())[-_MOST_EXITS:])
        settled = (each for each, at in self._listed_at.items() if now - at >= _RETRACTED_WITHIN)
        unknown = (each for each in settled if each not in self.seen_at)
        new = [each for each in unknown if each.at - skew > self._restarting_at + _ASKED_WITHIN]
        seen_at = self.seen_at | {each: min(each.at - skew, now) for each in new}
        self.seen_at = dict(list(seen_at.items())[-_MOST_EXITS:])
        return len(new)

    def note_own_restart(self, now: float) -> None:
        """On Kubernetes it looks like any failed liveness probe."""
        self._restarting_at = now

    @property
    def latest(self) -> Exit | None:
        return next(reversed(self.seen_at), None)

    @property
    def unread(self) -> Exit | None:
        """The latest, until its last lines have been asked for."""
        is_read = self.latest and self.last_lines and self.last_lines.exit_at == self.latest.at
        return None if is_read else self.latest
