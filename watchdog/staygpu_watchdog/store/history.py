"""The incidents, what was done about each, and when staygpu was watching. It is a sink of the loop's changes."""

import math
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from staygpu_exporter.clock import BOOTED_AT, Boot, Clock
from staygpu_exporter.model.change import Change, Incident, IncidentChange
from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.fault import Cause, Remedy
from staygpu_exporter.model.value import Seconds, Value, replace
from staygpu_exporter.storage import StateFile, StoredFile
from staygpu_exporter.text import DAY, plain
from staygpu_watchdog.attempt import AttemptChange, Outcome
from staygpu_watchdog.guarding import GuardChange

MOST_INCIDENTS = 200
_MOST_SPANS, _MOST_NAMES = 100, 100
_UNBROKEN = 60  # a shorter absence does not show
_SAVE_A_COUNT, _SAVE_WHILE_OPEN, _SAVE_WHILE_CALM = 1, 30, 600  # within so many seconds


Spans = tuple[tuple[Seconds, Seconds], ...]


class HistoryEntry(Value, kw_only=True):
    incident: Incident
    remedy: Remedy | None = None  # the last that was tried
    outcome: Outcome | None = None  # of that remedy; None while it is under way
    detail: str = ""  # what came of it
    left_undone: bool = False  # it failed, or could not load every model again
    may_have_cut: bool = False  # a request, by a restart


class HistoryFile(Value):
    entries: tuple[HistoryEntry, ...] = ()  # oldest first
    watched: Spans = ()  # the spans in which a sidecar could see the containers
    clock: Boot | None = None  # since format 2, like the next
    stopped: dict[str, Spans] = {}  # the spans of the last day in which each container was seen not to run

    @property
    def open(self) -> list[Incident]:
        return [entry.incident for entry in self.entries if entry.incident.ended is None]

    @property
    def watched_until(self) -> float:
        return self.watched[-1][1] if self.watched else 0


def _upgrade(old: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one slow span, from `slow_since` to the incident's end."""
    with suppress(LookupError, TypeError, AttributeError):  # damage, which the conversion then names
        for incident in (entry["incident"] for entry in old["entries"]):
            if since := incident.get("slow_since"):
                incident["slow"] = [[since, incident.get("ended") or max([since, *chain(*old["watched"])])]]
    return old


def _extended(spans: Spans, wall: float) -> Spans:
    goes_on = spans and 0 <= wall - spans[-1][1] < _UNBROKEN
    return (*spans[:-1], (spans[-1][0], wall)) if goes_on else (*spans[1 - _MOST_SPANS :], (wall, wall))


def history_in(directory: Path) -> StoredFile[HistoryFile]:
    return StoredFile(directory / "history.json", HistoryFile, format=2, upgrade=_upgrade)


class History:
    def __init__(self, directory: Path, clock: Clock) -> None:
        self.file, self._clock = StateFile(history_in(directory)), clock
        stored = self.file.read() or HistoryFile()
        if not (stored.clock and stored.clock.boot == clock.boot().boot):  # loop time starts anew with each boot
            skew = max(clock.skew(), stored.watched_until - clock.now())
            entries = tuple(replace(entry, incident=replace(entry.incident, skew=skew)) for entry in stored.entries)
            stored = replace(stored, entries=entries, clock=Boot(clock.boot().boot, BOOTED_AT + skew))
        self.contents, self._saved_at, self._save_within = stored, 0.0, math.inf

    def note(self, change: Change) -> None:
        match change:
            case IncidentChange(incident=incident):
                self._note_incident(incident, is_new=change.is_new)
            case GuardChange() if old := self._latest(change.run, Cause.GPU_ACCESS_LOST):
                outcome = Outcome.SUCCESS if change.worked else Outcome.FAILURE
                self._put(old, replace(old, remedy=Remedy.GUARD, outcome=outcome, detail=change.text))
            case AttemptChange(attempt=attempt) if old := self._latest(attempt.run, attempt.cause):
                new = HistoryEntry(
                    incident=old.incident,
                    remedy=attempt.remedy,
                    outcome=attempt.outcome,
                    detail=plain(change.text, 400),
                    left_undone=attempt.outcome is Outcome.FAILURE or bool(attempt.caveat),
                    may_have_cut=old.may_have_cut or (attempt.cut_short and attempt.restarted),
                )
                self._put(old, new)

    def keep_up(self, *, watching: bool, stopped: Iterable[str] = ()) -> None:
        """Call it after each step's changes."""
        if watching:
            old, wall = self.contents, self._clock.wall()
            stops = {name: spans for name, spans in old.stopped.items() if spans and wall - spans[-1][1] < DAY}
            stops |= {name: _extended(stops.get(name, ()), wall) for name in stopped}
            stops = dict(list(stops.items())[-_MOST_NAMES:])
            self.contents = HistoryFile(old.entries, _extended(old.watched, wall), self._clock.boot(), stops)
        routine = _SAVE_WHILE_OPEN if self.file.problem or self.contents.open else _SAVE_WHILE_CALM
        if self._clock.now() - self._saved_at >= min(routine, self._save_within):
            self.save()

    def save(self) -> None:
        self._saved_at, self._save_within = self._clock.now(), math.inf
        self.file.write(self.contents)

    def _note_incident(self, incident: Incident, *, is_new: bool) -> None:
        old = self._latest(incident.run, incident.cause)
        if old is None or is_new:
            self._put(None, HistoryEntry(incident=incident))
        elif (was := old.incident).began == incident.began:
            # Slow time and the count of requests change too often to be written each time.
            is_minor = replace(was, slow=incident.slow, requests_on_cpu=incident.requests_on_cpu) == incident
            within = _SAVE_WHILE_OPEN if was.requests_on_cpu == incident.requests_on_cpu else _SAVE_A_COUNT
            self._put(old, replace(old, incident=incident), save_within=within if is_minor else 0)

    def _latest(self, run: RunId, cause: Cause) -> HistoryEntry | None:
        entries = reversed(self.contents.entries)
        return next((each for each in entries if (each.incident.run, each.incident.cause) == (run, cause)), None)

    def _put(self, old: HistoryEntry | None, new: HistoryEntry, *, save_within: float = 0) -> None:
        entries = [new if entry is old else entry for entry in self.contents.entries] + ([] if old else [new])
        while len(entries) > MOST_INCIDENTS:
            entries.remove(next((entry for entry in entries if entry.incident.ended), entries[0]))
        self.contents = replace(self.contents, entries=tuple(entries))
        self._save_within = min(self._save_within, save_within)
