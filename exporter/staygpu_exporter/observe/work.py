"""When each of a run's processes last did any work, and how it has responded to checks since."""

from collections.abc import Sequence

from msgspec import Struct

from staygpu_exporter.model.readings import CheckReading, Gpu
from staygpu_exporter.model.work import Connections, Process, ProcessId, Response, Role, Vitals

_IDLE_CORES, _ONE_OR_TWO_TICKS = 0.003, 0.025  # timers and health checks take less, and Docker's least limit is 0.01
_IDLE_WORKERS = 0.02  # of a core
_CHECK_BYTES = 1500  # what one check puts on the loopback, at most
_MOST_CLIENTS = 256


class Part(Struct):
    process: Process
    computed_at: float
    mark: Process  # its counters, then or up to a minute ago
    marked_at: float
    failing_since: float = 0.0  # the first of an unbroken row of checks without an answer
    response: Response | None = None  # to the last one
    responded_at: float = 0.0
    blocked_since: float = 0.0  # the first of such a row in which none of its threads wanted the CPU


class Work:
    def __init__(self) -> None:
        self.parts: dict[ProcessId, Part] = {}
        self.at = self.card_loaded_at = self.talked_at = self.card_worked_at = self._unconnected_at = 0.0
        self.server_left_at = 0.0  # its process was in view, and is no longer
        self.gap_at = 0.0  # the first reading, or the first after a gap
        self.runners_worked_at = 0.0  # any of them computed, came or went
        self.held_up_at = 0.0  # the check after the last that found a slow reader or a silent process
        self.workers_computed_at = self._workers_cpu_seconds = 0.0
        self.connections = self._loopback_bytes = 0
        self.checked_at, self.sockets = 0.0, Connections()
        self.senders: dict[str, tuple[float, float]] = {}  # the readings between which each connected
        self.is_in_view = False

    def add(self, vitals: Vitals | None, cards: Sequence[Gpu], at: float, *, is_unbroken: bool) -> None:
        """After a gap, as from a suspend or `docker pause`, everything counts as having just worked."""
        had_a_server, before = self.server is not None, self.parts if is_unbroken else {}
        self.is_in_view, vitals = vitals is not None, vitals or Vitals(())
        self.parts = {each.id: _followed(before.get(each.id), each, at) for each in vitals.processes}
        runners = (part for part in self.parts.values() if part.process.role is Role.RUNNER)
        if self.parts.keys() != before.keys() or any(part.computed_at == at for part in runners):
            self.runners_worked_at = at
        if self.server or had_a_server:
            self.server_left_at = 0 if self.server or not self.is_in_view else at
        own_bytes = _CHECK_BYTES * len(self.parts) * (at - self.checked_at < 3 * (at - self.at))
        if abs(vitals.loopback_bytes - self._loopback_bytes) > own_bytes or not is_unbroken:
            self.talked_at = at
        if not cards or any(card.utilization != 0 for card in cards) or not is_unbroken:
            self.card_worked_at = at
        workers_used = abs(vitals.workers_cpu_seconds - self._workers_cpu_seconds)
        if workers_used > _IDLE_WORKERS * (at - self.at) or not is_unbroken:
            self.workers_computed_at = at
        self._workers_cpu_seconds = vitals.workers_cpu_seconds
        self.card_loaded_at = at if any(card.is_under_load for card in cards) else self.card_loaded_at
        self.senders, self.gap_at = (self.senders, self.gap_at) if is_unbroken else ({}, at)
        self._unconnected_at = self._unconnected_at if vitals.connections else at
        self.at, self.connections, self._loopback_bytes = at, vitals.connections, vitals.loopback_bytes

    def add_check(self, read: CheckReading) -> None:
        """A check that could not be made changes nothing."""
        if read.connections is None:
            return
        came_after = max(self.checked_at, self._unconnected_at)
        senders = sorted(read.connections.senders)[:_MOST_CLIENTS]
        self.senders = {client: self.senders.get(client, (came_after, read.at)) for client in senders}
        if self.sockets.has_a_slow_reader or any(part.failing_since for part in self.parts.values()):
            self.held_up_at = read.at
        self.checked_at, self.sockets = read.at, read.connections
        for key, response in read.responses.items():
            if part := self.parts.get(key):
                part.response, part.responded_at = response, read.at
                part.failing_since = 0 if response is Response.ANSWERS else part.failing_since or read.at
                is_blocked = response in (Response.STOPPED, Response.SILENT)
                part.blocked_since = (part.blocked_since or read.at) if is_blocked else 0
        for part in self.parts.values():
            if self.worked_at(part) > part.responded_at:
                part.failing_since = part.blocked_since = 0

    def note_an_answer(self) -> None:
        """From the API. A server's other failure is that of /slots, which only a check can end."""
        if (server := self.server) and not server.process.model:
            server.failing_since = server.blocked_since = 0

    def worked_at(self, part: Part) -> float:
        """CPU time is no work where the model is on a card that does nothing, and no byte moves."""
        if not part.process.vram:
            return part.computed_at
        return min(part.computed_at, max(self.card_worked_at, self.talked_at))

    @property
    def server(self) -> Part | None:
        return next((part for part in self.parts.values() if part.process.role is Role.SERVER), None)

    @property
    def is_in_doubt(self) -> bool:
        """The last check found something that only another check can end."""
        return bool(self.sockets.clients) or any(part.failing_since for part in self.parts.values())


def _followed(old: Part | None, new: Process, at: float) -> Part:
    if old is None:
        return Part(new, at, new, at)
    idle_use = _ONE_OR_TWO_TICKS + _IDLE_CORES * (at - old.marked_at)
    if new.cpu_seconds - old.mark.cpu_seconds > idle_use or new.disk_faults != old.mark.disk_faults:
        old.computed_at, old.blocked_since = at, 0
    if old.computed_at == at or at - old.marked_at > 60:
        old.mark, old.marked_at = new, at
    old.process = new
    return old
