"""Queues each message for each URL, on disk, and delivers it in the background.

A message enters the queue in the same write that marks its incidents as told, and leaves it when a service has taken
it. Only a kill between that and the next write repeats one. The file knows a URL by its position, and holds no secret.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import structlog

from staygpu.notify.alarms import alarms_in, all_clear, repeats_after
from staygpu.notify.message import compose
from staygpu.notify.news import SentMessage, Stage, due_news, ended
from staygpu.notify.sender import Destination, Failure, Message
from staygpu.notify.urls import Destinations
from staygpu_exporter.backoff import Backoff
from staygpu_exporter.collect.jobs import Jobs
from staygpu_exporter.model.errors import SourceError
from staygpu_exporter.model.snapshot import Snapshot
from staygpu_exporter.model.value import Count, Seconds, Value, replace
from staygpu_exporter.storage import StateFile, StoredFile
from staygpu_exporter.text import DAY
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.history import HistoryFile

Send = Callable[[Destination, Message], Failure | None]

_TRY_FOR = 3600
_MOST_QUEUED = 200
_ALARM_GRACE = 60  # an upgrade of Docker takes less

log = structlog.get_logger()


class _Delivery(Value):
    message: Message
    to: Count
    queued_at: Seconds


class _OutboxFile(Value):
    """Its times are wall times on disk, and loop times in memory."""

    marks: dict[str, Stage] = {}  # by the incident's key
    told: tuple[SentMessage, ...] = ()
    queue: tuple[_Delivery, ...] = ()
    mistakes: tuple[str, ...] = ()  # in the URLs, which have been told; since format 2, like the next two
    raised: frozenset[str] = frozenset()  # the alarms that have been told, and still last
    raised_at: dict[str, Seconds] = {}

    def with_times(self, convert: Callable[[float], float]) -> "_OutboxFile":
        told = tuple(replace(each, at=convert(each.at)) for each in self.told)
        queue = tuple(replace(each, queued_at=convert(each.queued_at)) for each in self.queue)
        return replace(self, told=told, queue=queue, raised_at={key: convert(at) for key, at in self.raised_at.items()})


class Outbox:
    def __init__(self, given: Destinations, send: Send, directory: Path, history: HistoryFile, jobs: Jobs) -> None:
        destinations, self._mistakes = given.usable, tuple(f"Notifications: {each}" for each in given.problems)
        self._destinations, self._send, self._jobs, self._clock = destinations, send, jobs, jobs.clock
        self._file = StateFile(StoredFile(directory / "notifications.json", _OutboxFile, format=2))
        stored, now = self._file.read() if destinations else None, jobs.clock.now()
        # What ended before notifications were set up, or long before this start, is no news.
        past = (each.incident for each in history.entries if each.incident.ended)
        stale: dict[str, Stage] = {each.key: "over" for each in past if not stored or now - ended(each, now) >= DAY}
        stored = (stored or _OutboxFile()).with_times(lambda at: min(at - jobs.clock.skew(), now))
        queue = tuple(delivery for delivery in stored.queue if delivery.to < len(destinations))
        if self._mistakes and self._mistakes != stored.mistakes:
            warning = Message("staygpu: some notifications reach nobody", "\n".join(self._mistakes), "warning")
            queue += tuple(_Delivery(warning, number, now) for number in range(len(destinations)))
        for mistake in self._mistakes:
            log.warning(mistake)
        self._keep(replace(stored, marks=stored.marks | stale, queue=queue, mistakes=self._mistakes))
        self._host, self._alarming_since = "", dict[str, float]()
        self._retries = [Backoff(first=5, longest=300) for _ in destinations]
        self._failures: dict[int, str] = {}
        self.outcomes = Counter({"success": 0, "failure": 0, "dropped": 0} if destinations else {})

    @property
    def problems(self) -> tuple[str, ...]:
        return *(mistake.removesuffix(".") for mistake in self._mistakes), *self._failures.values()

    def step(self, snapshot: Snapshot, report: Report) -> None:
        if not self._destinations:
            return
        self._host = next((seen.container.platform.host for seen in snapshot.assessments), self._host)
        if snapshot.listing:
            self._queue_alarms(snapshot)
        if snapshot.listing and not snapshot.listing.problem:
            self._queue_news(snapshot, report)
        for number, destination in enumerate(self._destinations):
            first = next((delivery for delivery in self._contents.queue if delivery.to == number), None)
            if first and snapshot.at >= self._retries[number].due:
                work = partial(self._send, destination, first.message)
                self._jobs.start(("notify", number), work, partial(self._note_result, first))

    def _queue_news(self, snapshot: Snapshot, report: Report) -> None:
        old, now = self._contents, snapshot.at
        if not (news := due_news(snapshot, report, old.marks, old.told)):
            return
        marks = {key: old.marks[key] for entry in report.history.entries if (key := entry.incident.key) in old.marks}
        for item in news:
            marks |= {entry.incident.key: item.mark for entry in item.entries}
        told = [each for each in old.told if now - each.at < DAY]
        if about := frozenset(topic for item in news for topic in item.topics):
            told.append(SentMessage(now, about))
        self._queue(compose(news, report, now, self._host), replace(old, marks=marks, told=tuple(told)))

    def _queue_alarms(self, snapshot: Snapshot) -> None:
        alarms, now = dict(alarms_in(snapshot, self._host)), snapshot.at
        self._alarming_since = {key: self._alarming_since.get(key, now) for key in alarms}
        for key in self._contents.raised - alarms.keys():
            self._queue(all_clear(key, self._host), replace(self._contents, raised=self._contents.raised - {key}))
        for key in alarms.keys() - self._contents.raised:
            recent = {other: at for other, at in self._contents.raised_at.items() if now - at < repeats_after(other)}
            if now - self._alarming_since[key] >= _ALARM_GRACE and key not in recent:
                marked = replace(self._contents, raised=self._contents.raised | {key}, raised_at=recent | {key: now})
                self._queue(alarms[key], marked)

    def _queue(self, message: Message | None, marked: _OutboxFile) -> None:
        now, numbers = self._clock.now(), range(len(self._destinations))
        queue = (*marked.queue, *(_Delivery(message, number, now) for number in numbers if message))
        self.outcomes["dropped"] += len(queue[:-_MOST_QUEUED])
        self._keep(replace(marked, queue=queue[-_MOST_QUEUED:]))

    def _note_result(self, delivery: _Delivery, result: Failure | SourceError | None) -> None:
        problem = Failure(str(result)) if isinstance(result, SourceError) else result
        number, name = delivery.to, self._destinations[delivery.to].name
        self.outcomes["failure" if problem else "success"] += 1
        if problem:
            self._retries[number].fail(self._clock.now())
            if number not in self._failures:
                log.warning("A notification failed.", to=name, problem=problem.reason)
            self._failures[number] = f"The last notification to {name} failed: {problem.reason}"
            if not (problem.is_final or self._clock.now() - delivery.queued_at >= _TRY_FOR):
                return
            self.outcomes["dropped"] += 1
            log.error("A notification is given up.", to=name, title=delivery.message.title)
        else:
            self._retries[number].reset()
            self._failures.pop(number, None)
            log.info("Sent a notification.", to=name, title=delivery.message.title)
        self._keep(replace(self._contents, queue=tuple(each for each in self._contents.queue if each is not delivery)))

    def _keep(self, contents: _OutboxFile) -> None:
        self._contents = contents
        self._file.write(contents.with_times(lambda at: at + self._clock.skew()))
