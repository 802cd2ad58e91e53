"""Why a server loaded a model again, and what that cost.

The log shows no unload. So alone it gives only a presumption: that a model stays for the server's keep-alive after its
load. A running sidecar also knows each model's real expiry and when its runner left, which tell `keep_alive: 0` and
`ollama stop` from an eviction.
"""

import math
from collections import deque
from collections.abc import Callable, Mapping
from itertools import takewhile

from msgspec import Struct

from staygpu_exporter.engines.gin import client_that_waited, has_an_own_load, last_request
from staygpu_exporter.interpret.load import Load
from staygpu_exporter.model import facts
from staygpu_exporter.model.hint import ReloadReason
from staygpu_exporter.model.value import Value
from staygpu_exporter.model.vocabulary import Placement

_MOST_RELOADS, _MOST_MODELS, _MOST_CUTS = 500, 64, 500
_OWN_ACTION_LASTS = 120
_CLIENT_SHOWS_WITHIN = 20  # runs of access lines

Options = Mapping[str, int | bool | None]


class Sighting(Value):
    """What the API and the process table have shown of a model."""

    expires_at: float  # the latest that lay ahead; 0 if none ever did
    keep_alive: float
    left_after: float  # the last reading that had it before it went
    within: float  # how much later it may have gone


class Stay(Struct):
    load: Load
    began_at: float
    ended_at: float
    client: str | None = None  # the address of the one that waited for it
    used_at: float = 0.0  # the last request before another model's load

    @property
    def seconds(self) -> float:
        return max(self.ended_at - self.began_at, 0)

    @property
    def options(self) -> Options:
        load = self.load
        layers = {"num_gpu": 0} if load.cpu_requested else {}
        return {"num_ctx": load.context, **load.options.shown, **load.options.named, **layers}


class Reloaded(Value, kw_only=True):
    reason: ReloadReason
    stay: Stay
    before: Stay
    evictor: Stay | None
    keep_alive: float
    requests_before: int
    is_presumed: bool


class Cut(Value):
    at: float
    prompt: facts.PromptCut
    models: frozenset[str | None]  # those that it may have gone to
    largest_context: int | None  # that each of them could have on the GPU


class Reloads:
    def __init__(self, keep_alive: float = 300, most_models: int = 0) -> None:
        self.keep_alive, self.most_models, self.cards_size = keep_alive, most_models, 0
        self.all: deque[Reloaded] = deque(maxlen=_MOST_RELOADS)
        self.cuts: deque[Cut] = deque(maxlen=_MOST_CUTS)
        self.stays: dict[str | None, Stay] = {}  # the latest of each model, oldest first
        self.requests = 0  # where they are counted
        self.own_action_at = -math.inf
        self._unloaded_by_request: set[str | None] = set()
        self._fingerprint: int | None = None
        self._lines_to_search, self._is_loading = 0, False

    def add_entry(self, entry: facts.LogEntry, at: float, time_of: Callable[[str], float | None] | None = None) -> None:
        """A saved log needs `time_of` an access line, since a run of them can span hours."""
        match fact := entry.fact:
            case facts.AccessLines():
                self.own_action_at = at if has_an_own_load(fact.text) else self.own_action_at
                stay = next(reversed(self.stays.values()), None)
                if stay and not self._is_loading and (line := last_request(fact.text)):
                    stay.used_at = (time_of and time_of(line)) or at
                if stay and self._lines_to_search:
                    stay.client = client_that_waited(fact.text, stay.seconds)
                    self._lines_to_search = 0 if stay.client else self._lines_to_search - 1
            case facts.PromptCut():
                self._add_cut(fact, at)
            case facts.LoadBegan():
                self._is_loading = True
            case facts.ServerStarted() if not (entry.engine and entry.engine.is_runner):  # each runner logs a start too
                self.stays.clear()
            case facts.Configured(keep_alive=float() | int() as keep_alive) if fact.fingerprint != self._fingerprint:
                self.keep_alive, self.most_models, self._fingerprint = keep_alive, fact.most_models, fact.fingerprint
                self.all.clear()  # the owner may have followed the advice
                self.cuts.clear()

    def _add_cut(self, cut: facts.PromptCut, at: float) -> None:
        """No such line names its model, but it has the context."""
        loads = [stay.load for stay in self.stays.values()]
        loads = [load for load in loads if load.context == cut.context] or loads
        largest = min((load.largest_context or 0 for load in loads), default=0)
        self.cuts.append(Cut(at, cut, frozenset(load.model for load in loads), largest or None))

    def add_load(self, stay: Stay, sighting: Sighting | None = None) -> ReloadReason | None:
        """None for a first load, and for one that follows a deliberate unload."""
        model, self._is_loading = stay.load.model, False
        uncured = (cut for cut in self.cuts if model not in cut.models or (stay.load.context or 0) <= cut.prompt.tokens)
        self.cuts = deque(uncured, maxlen=_MOST_CUTS)
        before = self.stays.pop(model, None)
        if stay.load.placement is Placement.FAILED or not model:
            return None
        others = [each for each in self.stays.values() if before and each.began_at >= before.began_at]
        self.stays = dict([*self.stays.items(), (model, stay)][-_MOST_MODELS:])
        self._lines_to_search = _CLIENT_SHOWS_WITHIN
        if before is None or stay.began_at - self.own_action_at < _OWN_ACTION_LASTS:
            return None
        seen = sighting or Sighting(max(before.ended_at, before.used_at) + self.keep_alive, self.keep_alive, 0, 0)
        reason, evictor = self._why(stay, before, others, seen) if seen.keep_alive else (None, None)
        if sighting is None and model in self._unloaded_by_request and reason is not ReloadReason.OPTIONS:
            return None
        if reason is None:
            self._unloaded_by_request = (self._unloaded_by_request | {model}) & self.stays.keys()
            kept = [each for each in self.all if not (each.is_presumed and each.stay.load.model == model)]
            self.all = deque(kept, maxlen=_MOST_RELOADS)
            return None
        self.all.append(
            Reloaded(
                reason=reason,
                stay=stay,
                before=before,
                evictor=evictor,
                keep_alive=seen.keep_alive,
                requests_before=self.requests,
                is_presumed=sighting is None,
            )
        )
        return reason

    def _why(
        self, stay: Stay, before: Stay, others: list[Stay], seen: Sighting
    ) -> tuple[ReloadReason | None, Stay | None]:
        if seen.expires_at <= before.ended_at:
            return None, None
        is_due, left_after = (
            stay.began_at >= seen.expires_at,
            seen.left_after if seen.left_after >= before.began_at else 0,
        )

        def left_around(began_at: float, ended_at: float = math.inf) -> bool:
            return not left_after or began_at - seen.within <= left_after <= ended_at + 1

        suspects = [
            each for each in others if each.began_at < seen.expires_at and left_around(each.began_at, each.ended_at)
        ]
        rivals = [each for each in suspects if self.most_models == 1 or not self.fit_together(before.load, each.load)]
        if not (rivals or is_due) and stay.options != before.options and left_around(stay.began_at):
            return ReloadReason.OPTIONS, None
        if evictors := rivals or (suspects if left_after or not is_due else []):
            return ReloadReason.EVICTED, evictors[0]
        return ReloadReason.EXPIRED if is_due and left_around(seen.expires_at) else None, None

    def fit_together(self, *loads: Load) -> bool:
        """On the empty cards, for all that the log shows."""
        return not self.cards_size or sum(load.need or 0 for load in loads) <= self.cards_size

    def since(self, moment: float, reason: ReloadReason) -> list[Reloaded]:
        recent = takewhile(lambda each: each.stay.began_at > moment, reversed(self.all))
        return [each for each in recent if each.reason is reason][::-1]
