"""Attempts and budgets on disk, so that they outlive the sidecar."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from staygpu_exporter.clock import Boot, Clock, shift
from staygpu_exporter.model.container import RunId
from staygpu_exporter.model.engine import Reload
from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.value import Count, Seconds, Value, replace
from staygpu_exporter.storage import StateFile, StoredFile
from staygpu_watchdog.attempt import Attempt
from staygpu_watchdog.store.journal_entry import LARGEST_BUDGET, JournalEntry

_MOST_NAMES = 200
_RETRY = 5
_NO_ENTRY = JournalEntry()


class Kept(Value):
    """A model that a remedy loaded with its owner's keep-alive, until a request has shown that this holds."""

    run: RunId
    model: Reload
    at: Seconds
    repairs: Count = 0


class JournalFile(Value):
    """Its times are wall times on disk, and loop times in memory."""

    clock: Boot | None
    remedies: dict[Remedy, dict[str, JournalEntry]] = {}  # and by container name
    own_restarts: tuple[Seconds, ...] = ()
    kept: tuple[Kept, ...] = ()
    guarded: tuple[RunId, ...] = ()  # the runs whose devices systemd has listed

    def entries(self, remedy: Remedy) -> Mapping[str, JournalEntry]:
        return self.remedies.get(remedy, {})

    def entry(self, name: str, remedy: Remedy) -> JournalEntry:
        return self.entries(remedy).get(name, _NO_ENTRY)

    def open_attempt(self, name: str) -> Attempt | None:
        return next(filter(None, (self.entry(name, remedy).open for remedy in self.remedies)), None)

    def shifted(self, seconds: float) -> "JournalFile":
        remedies = {
            remedy: {name: entry.shifted(seconds) for name, entry in entries.items()}
            for remedy, entries in self.remedies.items()
        }
        own, kept = (at + seconds for at in self.own_restarts), (shift(each, seconds, "at") for each in self.kept)
        return replace(self, remedies=remedies, own_restarts=tuple(own), kept=tuple(kept))


def _upgrade(old: dict[str, Any]) -> dict[str, Any]:
    """Formats 1 and 2 had a field for each remedy."""
    return {**old, "remedies": {"restart": old.get("containers", {}), "move_back": old.get("moves", {})}}


def journal_in(directory: Path) -> StoredFile[JournalFile]:
    return StoredFile(directory / "journal.json", JournalFile, format=3, upgrade=_upgrade)


class Journal:
    def __init__(self, directory: Path, clock: Clock) -> None:
        self.file, self._clock = StateFile(journal_in(directory), "nothing will be restarted"), clock
        self.contents, self._tried_at = JournalFile(None), 0.0

    def keep_up(self) -> None:
        """Call it before anything else, and then at every step. It also writes the times anew if the clock was set."""
        now = self._clock.now()
        if (self.file.problem or self.contents.clock != self._clock.boot()) and now - self._tried_at >= _RETRY:
            self._tried_at = now
            if not self.file.was_read and (stored := self.file.read()):
                self._load(stored.shifted(-self._clock.skew(stored.clock)), now)
            self._save(self.contents)

    def record(self, name: str, entry: JournalEntry, remedy: Remedy) -> None:
        """For a step that has happened. If the write fails, it stays in memory and is written later."""
        self.contents = self._with(name, entry, remedy)
        self._save(self.contents)

    def note(self, **fields: object) -> bool:
        """Like `record`, for what is no attempt. Returns whether it is on disk."""
        before, self.contents = self.contents, replace(self.contents, **fields)
        return not self.file.problem if before == self.contents else self._save(self.contents)

    def promise(self, name: str, entry: JournalEntry, remedy: Remedy) -> bool:
        """For a step that is about to happen. If the write fails, it returns False and the step must not be taken."""
        return self._save(self._with(name, entry, remedy))

    def promise_own_restart(self, now: float) -> bool:
        return self._save(replace(self.contents, own_restarts=(*self.contents.own_restarts, now)[-LARGEST_BUDGET:]))

    def _with(self, name: str, entry: JournalEntry, remedy: Remedy) -> JournalFile:
        others = [(other, old) for other, old in self.contents.entries(remedy).items() if other != name]
        others.sort(key=lambda item: item[1].open is not None)  # the least recent go first, and open ones last
        entries = dict([*others, (name, entry)][-_MOST_NAMES:])
        return replace(self.contents, remedies=self.contents.remedies | {remedy: entries})

    def _load(self, stored: JournalFile, now: float) -> None:
        """After a reboot with a clock that is behind, the latest attempt counts as made just now."""
        entries = (entry for each in stored.remedies.values() for entry in each.values() if entry.attempts)
        latest = max([now, *stored.own_restarts, *(entry.attempts[-1].began for entry in entries)])
        self.contents = stored.shifted(now - latest)

    def _save(self, contents: JournalFile) -> bool:
        contents = replace(contents, clock=self._clock.boot())
        if written := self.file.write(contents.shifted(self._clock.skew(contents.clock))):
            self.contents = contents
        return written
