"""What the journalled remedies share: an attempt is written before it begins, and again at each step."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.change import Change
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.fault import Remedy
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import replace
from staygpu_watchdog.attempt import Attempt, Outcome, Phase, change_to
from staygpu_watchdog.remedies.keep_alive import keep
from staygpu_watchdog.store.journal import Journal
from staygpu_watchdog.store.journal_entry import JournalEntry

_Result = TypeVar("_Result")


class Attempts:
    """Of one remedy, by container name."""

    def __init__(self, remedy: Remedy, journal: Journal, jobs: Jobs) -> None:
        self._remedy, self._journal, self._jobs = remedy, journal, jobs
        self.changes: list[Change] = []  # for the watchdog to take

    def entry(self, name: str) -> JournalEntry:
        return self._journal.contents.entry(name, self._remedy)

    def open(self) -> dict[str, Attempt]:
        entries = self._journal.contents.entries(self._remedy)
        return {name: entry.open for name, entry in entries.items() if entry.open}

    def waiting(self) -> dict[str, Attempt]:
        """The open attempts for which no job is running."""
        return {name: each for name, each in self.open().items() if not self._jobs.is_running(self._remedy, name)}

    def in_their_runs(self, snapshot: Snapshot, longest: float, what: str) -> Iterator[tuple[Attempt, Assessment]]:
        """The waiting attempts that can go on. One whose run has ended, or that is too old, is cancelled."""
        if not snapshot.listing or snapshot.listing.problem:
            return
        assessments, now = {seen.container.name: seen for seen in snapshot.assessments}, snapshot.at
        for name, attempt in self.waiting().items():
            seen = assessments.get(name)
            if seen is None or seen.container.run != attempt.run or seen.container.stopped_at is not None:
                self.record(name, attempt.end(Outcome.CANCELLED, f"The container stopped during the {what}.", now))
            elif now - attempt.began > longest:
                self.record(name, attempt.end(Outcome.CANCELLED, f"The {what} was interrupted for too long.", now))
            else:
                yield attempt, seen

    def begin(self, name: str, attempt: Attempt, **details: object) -> bool:
        """False if the journal cannot be written, and then nothing may be done."""
        if written := self._journal.promise(name, self.entry(name).plus(attempt), self._remedy):
            change = change_to(attempt, name)
            self.changes.append(replace(change, level="warning", details=details or change.details))
        return written

    def record(self, name: str, attempt: Attempt) -> None:
        entry = self.entry(name)
        before = entry.open
        if before is None or attempt == before:
            return
        if before.phase is Phase.RELOADING and (attempt.outcome or attempt.phase is not before.phase):
            keep(self._journal, attempt.new_run or attempt.run, before.models, self._jobs.clock.now())
        self._journal.record(name, entry.plus(attempt), self._remedy)
        if attempt.outcome or (attempt.phase is not before.phase and attempt.restarted):
            self.changes.append(change_to(attempt, name))

    def hand_over(
        self, name: str, work: Callable[[], _Result], after: Callable[[Attempt, _Result | SourceError, float], Attempt]
    ) -> None:
        """Runs `work` as a background job, and records what `after` makes of its result."""

        def record(result: _Result | SourceError) -> None:
            if attempt := self.entry(name).open:
                self.record(name, after(attempt, result, self._jobs.clock.now()))

        self._jobs.start((self._remedy, name), work, record)
