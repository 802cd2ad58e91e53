"""The models that a run's API lists."""

from collections import deque
from collections.abc import Callable

from staygpu_exporter.model.engine import Served
from staygpu_exporter.model.readings import ApiReading
from staygpu_exporter.model.value import Value
from staygpu_exporter.observe.log import LogHistory

_FAILURES_THAT_COUNT = 3  # one slow or failed poll means nothing
_ANSWER_LASTS = 120
_POLL_TAKES = 5
_LEAST_KEEP_ALIVE, _MOST_EXPIRIES = 0.5, 512
_MOST_GONE = 64


class Listed(Value):
    served: Served
    since: float = 0.0  # 0 if it was there at the first poll
    expires_at: float | None = None  # in loop time
    settled_at: float = 0.0  # a poll that showed its load to be over: Ollama's expiry moves with the clock until then
    settled_by: float = 0.0  # when that poll's answer had come
    moved: tuple[float, float] = (0, 0)  # the polls between which its expiry last moved; the first may be 0
    was_pinned: bool = False  # until its expiry was brought forward to the present


class ServedModels:
    def __init__(self) -> None:
        self.models: dict[str, Listed] = {}  # by name, from the last answer however old
        self.names: dict[str, str] = {}  # by key, of those that have left too
        self._expiries: deque[tuple[str | None, float, float]] = deque(maxlen=_MOST_EXPIRIES)  # with the poll of each
        self.gone_after: dict[str | None, float] = {}  # by key: the last poll that listed a model before it left
        self.at = self.up_since = self.changed_at = self.used_at = 0.0
        self.unloaded_at = 0.0  # a model has left, and none has come since
        self.unlogged_at = 0.0  # the first answered poll that no line of the log has followed
        self.failures = 0
        self.unanswered_since = 0.0  # though each connection was accepted
        self.problem: str | None = None

    def is_current(self, now: float) -> bool:
        return not self.problem and now - self.at < _ANSWER_LASTS

    def add_failure(self, read: ApiReading, *, is_loading: bool) -> None:
        self.failures += 1
        self.unanswered_since = (self.unanswered_since or read.at) if read.is_unanswered else 0
        if self.failures >= _FAILURES_THAT_COUNT and not is_loading:
            self.problem, self.up_since = read.problem, 0

    def add(self, read: ApiReading, log: LogHistory, load_began: Callable[[str | None], float], skew: float) -> None:
        """`load_began` gives the last sign that a model was being loaded. A poll before that has settled nothing."""
        before, at = self.models, read.at
        self.models = {each.name: self._listed(each, read, load_began(each.key), skew) for each in read.models or ()}
        gone = {old.served.key: self.at for name, old in before.items() if name not in self.models}
        self.gone_after = dict([*self.gone_after.items(), *gone.items()][-_MOST_GONE:])
        for each in self.models.values():
            if each.moved[1] == at and each.expires_at and each.expires_at > at + _LEAST_KEEP_ALIVE:
                self._expiries.append((each.served.key, at, each.expires_at))
        names = self.names | {each.key: each.name for each in read.models or () if each.key}
        self.names = dict(list(names.items())[-_MOST_GONE:])
        if self._may_have_left_unlisted(log):
            self.unloaded_at = at
        if self.at and before.keys() != self.models.keys():
            # Between two polls, a model that expired looks like one that a request evicted just before its expiry.
            self.changed_at, self.unloaded_at = at, 0 if self.models.keys() - before.keys() else at
        if any(name not in before or before[name].expires_at != new.expires_at for name, new in self.models.items()):
            self.used_at = at
        self.unlogged_at = at if self.unlogged_at <= log.read_at else self.unlogged_at
        self.at, self.up_since, self.failures, self.problem = at, self.up_since or at, 0, None
        self.unanswered_since = 0

    def expiry_before(self, key: str | None, moment: float) -> tuple[float, float]:
        """The last that lay ahead, and the keep-alive that gave it. With `keep_alive: 0` there is none."""
        known = [
            (expires_at, expires_at - at) for each, at, expires_at in self._expiries if each == key and at < moment
        ]
        return (known[-1][0], max(lead for _, lead in known[-3:])) if known else (0, 0)

    def _listed(self, served: Served, read: ApiReading, load_began: float, skew: float) -> Listed:
        at = read.at
        old, expires_at = self.models.get(served.name), served.expires_at and served.expires_at - skew
        stands_still = old is not None and old.served.expires_at == served.expires_at
        old = old or Listed(served, since=at if self.at else 0)
        settled_at, settled_by = (old.settled_at, old.settled_by) if old.settled_at > load_began else (0, 0)
        if not (settled_at or served.busy) and (expires_at is None or (stands_still and self.at > load_began)):
            settled_at, settled_by = at, at + read.took
        expires_at, moved = (old.expires_at, old.moved) if stands_still else (expires_at, (self.at, at))
        was_pinned = (old.served.pinned or old.was_pinned) and expires_at is not None and expires_at < at + _POLL_TAKES
        return Listed(served, old.since, expires_at, settled_at, settled_by, moved, was_pinned)

    def _may_have_left_unlisted(self, log: LogHistory) -> bool:
        """A model can come and go between two polls, or go just before the first."""
        listed, loads = {each.served.key for each in self.models.values()}, log.server.run.loads
        if self.at:
            return log.changed_at > self.at and next(reversed(loads), None) not in listed
        return bool(loads.keys() - listed) or bool(log.problem) or not (loads or log.server.version)
