"""Which incidents to tell the owner about, and when. Pure.

Theory of operation. An incident is marked with the last that was told of it: that it is open, that a remedy failed, or
that it is over. Each step works the news out afresh from the history and those marks, so a sidecar that restarts
neither repeats nor forgets any. A container's incidents are told together, since one trouble can pass through several
causes and runs. Each mark has its own caps, so that good news never uses up the room for bad.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal

from staygpu_exporter.model.change import Incident
from staygpu_exporter.model.fault import Cause, Remedy
from staygpu_exporter.model.snapshot import Assessment, Snapshot
from staygpu_exporter.model.value import Seconds, Value, replace
from staygpu_exporter.model.vocabulary import State
from staygpu_exporter.text import DAY
from staygpu_watchdog.attempt import Outcome, Phase
from staygpu_watchdog.policy.decision import ROUTINE_WAITS
from staygpu_watchdog.report import Report
from staygpu_watchdog.store.history import HistoryEntry

Stage = Literal["open", "failed", "over"]
Topic = tuple[str, Cause, Stage]  # with the name of its container

_GRACE = 60  # an incident that ends within this time is one message in all
_PATIENCE = 900  # with a cure that staygpu is still working on
_SETTLE = 5  # after an end, since another cause or container may follow
_WAVE = 60  # incidents that begin this close together go into one message
_LONGEST_HOLD = {True: 300, False: 30}  # of a message for the rest of its wave, by whether its incidents are over
_CAPS = ((3, 3600), (8, DAY))  # for one cause in one container
_CAP_OF_ALL = (20, 3600)


class SentMessage(Value):
    """A message that counts against the caps."""

    at: Seconds
    about: frozenset[Topic]


class News(Value, kw_only=True):
    """Of one container."""

    name: str
    entries: Sequence[HistoryEntry]  # those that have not been told as over, oldest first
    seen: Assessment | None  # None once it is no longer watched
    mark: Stage
    due: float
    topics: frozenset[Topic]  # empty where this only ends what an earlier message began, which no cap holds back
    fills_a_cap: bool = False

    @property
    def is_over(self) -> bool:
        return self.mark == "over"

    @property
    def began(self) -> float:
        return _proven(self.entries[-1].incident)


def began(incident: Incident) -> float:
    """In loop time, like the next."""
    return incident.began - incident.skew


def ended(incident: Incident, now: float) -> float:
    return incident.ended - incident.skew if incident.ended else now


def _proven(incident: Incident) -> float:
    return began(incident) + incident.proven_after


def due_news(snapshot: Snapshot, report: Report, marks: Mapping[str, Stage], told: Sequence[SentMessage]) -> list[News]:
    """What the next message has, if it is time for one."""
    now, pending = snapshot.at, defaultdict(list)
    for entry in report.history.entries:
        if marks.get(entry.incident.key) != "over":
            pending[entry.incident.container].append(entry)
    assessments = {seen.container.name: seen for seen in snapshot.assessments}
    news = []
    for name, entries in pending.items():
        item = _news(name, entries, assessments.get(name), report, marks, now)
        if item and (left := max((_messages_left(topic, told, now) for topic in item.topics), default=math.inf)) > 0:
            news.append(replace(item, fills_a_cap=left == 1))
    due = [item for item in news if item.due <= now]
    return due if any(_may_go(item, news, now) for item in due) else []


def _may_go(item: News, news: Sequence[News], now: float) -> bool:
    more_to_come = any(other.due > now and abs(other.began - item.began) <= _WAVE for other in news)
    return not more_to_come or now - item.due >= _LONGEST_HOLD[item.is_over]


def _news(
    name: str,
    entries: Sequence[HistoryEntry],
    seen: Assessment | None,
    report: Report,
    marks: Mapping[str, Stage],
    now: float,
) -> News | None:
    def news(mark: Stage, due: float, about: Sequence[Incident]) -> News:
        topics = frozenset((name, incident.cause, mark) for incident in about)
        return News(name=name, entries=entries, seen=seen, mark=mark, due=due, topics=topics)

    incidents, last = [entry.incident for entry in entries], entries[-1]
    untold = [incident for incident in incidents if incident.key not in marks]
    attempt, decision = report.journal.open_attempt(name), report.decisions.get(name)
    has_failed = last.outcome is Outcome.FAILURE and seen is not None and seen.state is not State.OK
    is_clear = seen is None or seen.complete

    if all(incident.ended for incident in incidents) and not (attempt or has_failed):
        due = max(ended(incident, 0) for incident in incidents) + (_SETTLE if is_clear else _GRACE)
        return news("over", due, untold[-1:] if untold == incidents else [])  # the earlier ones led up to the last
    # The advice learns of a move's outcome one step later.
    last_move = report.journal.entry(name, Remedy.MOVE_BACK).attempts[-1:]
    if not is_clear or any(move.ended and now - move.ended < 1 for move in last_move):
        return news("open", math.inf, [])

    is_stopped = attempt is not None and attempt.phase is Phase.STARTING
    is_in_hand = bool(decision and decision.remedy and decision.held in ROUTINE_WAITS) and not is_stopped
    if (is_stopped or (has_failed and not is_in_hand)) and marks.get(last.incident.key) != "failed":
        return news("failed", (attempt.began if attempt else _proven(last.incident)) + _GRACE, [last.incident])
    if untold:
        about = [incident for incident in untold if not incident.ended] or untold[-1:]
        return news("open", _proven(about[0]) + (_PATIENCE if is_in_hand else _GRACE), about)
    return news("open", math.inf, []) if is_in_hand else None  # never due, but the rest of its wave waits for it


def _messages_left(topic: Topic, told: Sequence[SentMessage], now: float) -> int:
    about_it = [message.at for message in told if topic in message.about]
    of_its_mark = [message.at for message in told if any(mark == topic[2] for _, _, mark in message.about)]
    caps = (*((about_it, *cap) for cap in _CAPS), (of_its_mark, *_CAP_OF_ALL))
    return min(most - sum(now - at < window for at in times) for times, most, window in caps)
