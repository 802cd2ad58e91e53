"""A run's requests, by its log or its own counters."""

from collections.abc import Callable
from typing import NamedTuple

from staygpu_exporter.engines.gin import STREAM_SKEW, read_requests
from staygpu_exporter.model import facts
from staygpu_exporter.model.counts import Counts
from staygpu_exporter.model.engine import Tally

_MOST_AT_ONCE = 100_000
LONG_WAIT = 20  # longer than Ollama holds a request for an eviction or an unload


class Answers(NamedTuple):
    """Requests whose lines follow one another. No line names the model that answered."""

    first_at: float
    last_at: float
    generations: int  # which no embedding model can have answered
    others: int


class Traffic:
    def __init__(self, *, has_access_lines: bool) -> None:
        self._has_access_lines = has_access_lines
        self.last_request_at = self.pull_began_at = 0.0
        self.answered_up_to = 0.0  # no request that a client sent later than this has had its answer
        self.gave_up_at = 0.0  # a client did, after a long wait for a slot
        self._abandoned_at = self._long_request_ended_at = 0.0  # the two lines of that, which come in either order
        self.tally: Tally | None = None
        self.progressed_at = 0.0  # by that; a poll without an open request counts too
        self.open_tasks = 0  # by llama-server's lines
        self.tokens_a_second: float | None = None  # of the latest request

    def add_tally(self, new: Tally, counts: Counts, at: float) -> None:
        """The server gives only sums, so each request since the last poll counts with their mean duration."""
        old, self.tally = self.tally, new
        if old is None or not (old.open and new.open) or new.progress != old.progress:
            self.progressed_at = at
        if old is None or not 0 < (requests := new.requests[0] - old.requests[0]) <= _MOST_AT_ONCE:
            return
        self.last_request_at = at
        counts.requests = counts.requests.plus([max(new.requests[1] - old.requests[1], 0) / requests] * int(requests))
        for of_the_prompt, before, after in ((True, old.prompt, new.prompt), (False, old.generated, new.generated)):
            timing = facts.Timing(of_the_prompt, max(int(after[0] - before[0]), 0), max(after[1] - before[1], 0))
            self.add(timing, counts, at, lambda _: at)

    def add(self, fact: facts.Fact, counts: Counts, at: float, time_of: Callable[[str], float]) -> Answers | None:
        match fact:
            case facts.AccessLines():
                requests = read_requests(fact.text)
                self.pull_began_at = 0 if requests.pull_ended else self.pull_began_at
                if requests.answers_a_client:
                    _, has_more_lines, last_line = fact.text.rpartition("\n")
                    sent_by = max(at, time_of(last_line)) if has_more_lines else at - sum(requests.seconds)
                    self.answered_up_to = max(self.answered_up_to, sent_by + STREAM_SKEW)
                if requests.seconds:
                    counts.requests = counts.requests.plus(requests.seconds)
                    last_at = time_of(requests.last_line) if requests.last_line else at
                    self.last_request_at = max(self.last_request_at, last_at)
                    if max(requests.seconds) >= LONG_WAIT:
                        self._long_request_ended_at = last_at
                        self._note_a_long_wait()
                    return Answers(at, last_at, len(requests.seconds) - requests.embeddings, requests.embeddings)
            case facts.RequestSeen():
                self.open_tasks = max(self.open_tasks + (-1 if fact.ended else 1), 0)
                self.last_request_at = max(self.last_request_at, at)
                return Answers(at, at, 0, 1) if fact.ended and not self._has_access_lines else None
            case facts.Timing():
                counts.add_timing(fact)
                if not fact.of_the_prompt and fact.tokens > 1 and fact.seconds:
                    self.tokens_a_second = fact.tokens / fact.seconds
            case facts.LoadFinished() | facts.LoadFailed():
                self.last_request_at, self.tokens_a_second = max(self.last_request_at, at), None
                self.open_tasks = 0
            case facts.ModelUnloaded():
                self.open_tasks = 0
            case facts.WaitAbandoned():
                self._abandoned_at = at
                self._note_a_long_wait()
            case facts.PullBegan():
                self.pull_began_at = at
        return None

    def _note_a_long_wait(self) -> None:
        if abs(self._abandoned_at - self._long_request_ended_at) <= 2 * STREAM_SKEW:
            self.gave_up_at = self._abandoned_at
