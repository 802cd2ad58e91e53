"""Queues each message for each URL, on disk, and delivers it in the background.

A message enters the queue in the same write that marks its incidents as told, and leaves it when a service has taken
it. Only a kill between that and the next write repeats one. The file knows a URL by its position, and holds no secret.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import structlog

from staygpu.notify.message import compose
from staygpu.notify.news import DAY, SentMessage, Stage, due_news
from staygpu.notify.sender import Destination, Failure, Message
from staygpu_exporter.clock import Clock, has_passed
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.numbers import Count, Seconds
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_exporter.storage import ExpendableFile, StoredFile
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.history import HistoryFile

Send = Callable[[Destination, Message], Failure | None]

_TRY_FOR = 3600
_FIRST_PAUSE, _LONGEST_PAUSE = 5, 300
_MOST_QUEUED = 200

log = structlog.get_logger()


@dataclass(frozen=True)
class _Delivery:
    message: Message
    to: Count
    queued_at: Seconds


@dataclass(frozen=True)
class _OutboxFile:
    marks: dict[str, Stage] = field(default_factory=dict)  # by the incident's key
    told: tuple[SentMessage, ...] = ()
    queue: tuple[_Delivery, ...] = ()


class Outbox:
    def __init__(
        self,
        destinations: Sequence[Destination],
        send: Send,
        directory: Path,
        history: HistoryFile,
        jobs: Jobs,
        clock: Clock,
    ) -> None:
        self._destinations, self._send, self._jobs, self._clock = destinations, send, jobs, clock
        self._file = ExpendableFile(StoredFile(directory / "notifications.json", _OutboxFile, format=1))
        stored = self._file.read() if destinations else None
        # What ended before notifications were set up, or long before this start, is no news.
        past = (each.incident for each in history.entries if each.incident.ended)
        stale: dict[str, Stage] = {
            each.key: "over" for each in past if not stored or has_passed(DAY, each.ended, clock.now())
        }
        stored = stored or _OutboxFile()
        queue = tuple(delivery for delivery in stored.queue if delivery.to < len(destinations))
        self._contents = _OutboxFile(stored.marks | stale, stored.told, queue)
        if destinations:
            self._file.write(self._contents)
        self._retries: dict[int, tuple[float, float]] = {}  # by URL: the monotonic time of the next, and its pause
        self.problems: dict[int, str] = {}
        self.outcomes = Counter({"success": 0, "failure": 0, "dropped": 0} if destinations else {})

    @property
    def is_sending(self) -> bool:
        return any(self._jobs.is_running(("notify", number)) for number in range(len(self._destinations)))

    def step(self, snapshot: Snapshot, report: Report) -> None:
        if not self._destinations:
            return
        if snapshot.listing and not snapshot.listing.problem:
            self._queue_news(snapshot, report)
        for number, destination in enumerate(self._destinations):
            first = next((delivery for delivery in self._contents.queue if delivery.to == number), None)
            if first and self._clock.monotonic() >= self._retries.get(number, (0, 0))[0]:
                work = partial(self._send, destination, first.message)
                self._jobs.start(("notify", number), work, partial(self._note_result, first))

    def _queue_news(self, snapshot: Snapshot, report: Report) -> None:
        old, now = self._contents, snapshot.at
        if not (news := due_news(snapshot, report, old.marks, old.told)):
            return
        marks = {key: old.marks[key] for entry in report.history.entries if (key := entry.incident.key) in old.marks}
        for item in news:
            marks |= {entry.incident.key: item.mark for entry in item.entries}
        told = [each for each in old.told if not has_passed(DAY, each.at, now)]
        if about := frozenset(topic for item in news for topic in item.topics):
            told.append(SentMessage(now, about))
        message = compose(news, report, now)
        queue = (*old.queue, *(_Delivery(message, number, now) for number in range(len(self._destinations))))
        self.outcomes["dropped"] += len(queue[:-_MOST_QUEUED])
        self._keep(_OutboxFile(marks, tuple(told), queue[-_MOST_QUEUED:]))

    def _note_result(self, delivery: _Delivery, result: Failure | SourceError | None) -> None:
        problem = Failure(str(result)) if isinstance(result, SourceError) else result
        number, name = delivery.to, self._destinations[delivery.to].name
        self.outcomes["failure" if problem else "success"] += 1
        if problem:
            pause = min(self._retries.get(number, (0, 0))[1] * 2 or _FIRST_PAUSE, _LONGEST_PAUSE)
            self._retries[number] = self._clock.monotonic() + pause, pause
            if number not in self.problems:
                log.warning("A notification failed.", to=name, problem=problem.reason)
            self.problems[number] = f"The last notification to {name} failed: {problem.reason}"
            if not (problem.is_final or has_passed(_TRY_FOR, delivery.queued_at, self._clock.now())):
                return
            self.outcomes["dropped"] += 1
            log.error("A notification is given up.", to=name, title=delivery.message.title)
        else:
            self._retries.pop(number, None)
            self.problems.pop(number, None)
            log.info("Sent a notification.", to=name, title=delivery.message.title)
        self._keep(replace(self._contents, queue=tuple(each for each in self._contents.queue if each is not delivery)))

    def _keep(self, contents: _OutboxFile) -> None:
        self._contents = contents
        self._file.write(contents)
