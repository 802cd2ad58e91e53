"""Where each model has been, so that a request can be put down to the CPU.

No access line names its model. So a request counts only if every model that could have answered it was on the CPU
against its owner's wish. A logged load begins a stay, and live placement corrects it.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from staygpu_exporter.engines.gin import STREAM_SKEW
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.vocabulary import Placement
from staygpu_exporter.observe.log import TimedLoad
from staygpu_exporter.observe.observations import Observations
from staygpu_exporter.observe.traffic import Answers

_MOST_MODELS, _MOST_STAYS, _MOST_WAITING = 64, 16, 1000


class _Stay(NamedTuple):
    since: float
    on_the_cpu: bool | None  # None once it has left
    embeds_only: bool = False


class Stays:
    def __init__(self) -> None:
        self.last_on_gpu: dict[str | None, tuple[float, float]] = {}  # as a View has it
        self._stays: dict[str | None, list[_Stay]] = {}
        self._placed_at = 0.0
        self._waiting: deque[Answers] = deque(maxlen=_MOST_WAITING)

    def add_logged(self, ended: Iterable[TimedLoad | Answers]) -> None:
        for each in ended:
            if isinstance(each, Answers):
                self._waiting.append(each)
            else:  # the line of the request that loaded it may come ahead of the load's last
                missed = each.load.placement is Placement.CPU and not each.load.cpu_requested
                self._begin(each.load.model, _Stay(max(each.began_at, each.ended_at - STREAM_SKEW), missed))

    def add_placed(self, models: Sequence[Model], observed: Observations, now: float) -> None:
        for model in (model for model in models if not model.is_settling):
            stays = self._stays.get(model.key, [])
            if model.placement is Placement.UNKNOWN and stays and stays[-1].on_the_cpu is not None:
                if stays[-1].on_the_cpu:  # what was known until now still holds for that time
                    self._begin(model.key, _Stay(max(self._placed_at, stays[-1].since), False))
                continue
            self._stays[model.key] = earlier = [stay for stay in stays if stay.since < model.loaded_at]
            since = stays[len(earlier)].since if len(stays) > len(earlier) else model.loaded_at
            self._begin(model.key, _Stay(since, model.missed_the_gpu, model.embeds_only))
            if model.vram and model.placement is Placement.GPU:
                self.last_on_gpu[model.key] = model.loaded_at, observed.runners.at
        self._placed_at = now
        known_at = 0 if observed.awaits_its_listing(now) else observed.served.at
        for key in self._stays.keys() - {model.key for model in models}:
            if self._stays[key][-1].on_the_cpu is not None and self._stays[key][-1].since + STREAM_SKEW < known_at:
                self._begin(key, _Stay(known_at, None))

    def take_slow_requests(self, observed: Observations, now: float) -> Iterator[tuple[float, int]]:
        """When they ended, and how many. Where load lines may be missing, they wait for the live readings."""
        polled_at = now if observed.served.failures else observed.served.at
        if min(polled_at, observed.runners.at) < max(observed.log.gap_at, observed.first_seen_at):
            return
        while self._waiting and not (observed.log.server.loading and now - self._waiting[0].last_at < STREAM_SKEW):
            answers = self._waiting.popleft()
            there = [*self._at(answers.first_at), *self._at(answers.last_at)]
            generating = [stay for stay in there if not stay.embeds_only]
            count = answers.generations * _all_on_the_cpu(generating) + answers.others * _all_on_the_cpu(there)
            if count and observed.expects_gpu:
                yield answers.last_at, count

    def _begin(self, key: str | None, stay: _Stay) -> None:
        stays = sorted([*self._stays.pop(key, ()), stay], key=lambda each: each.since)
        self._stays[key] = stays[-_MOST_STAYS:]
        if len(self._stays) > _MOST_MODELS:
            self.last_on_gpu.pop(oldest := next(iter(self._stays)), None)
            del self._stays[oldest]

    def _at(self, moment: float) -> Iterator[_Stay]:
        for stays in self._stays.values():
            latest = next((stay for stay in reversed(stays) if stay.since <= moment), None)
            if latest and latest.on_the_cpu is not None:
                yield latest


def _all_on_the_cpu(stays: Sequence[_Stay]) -> bool:
    return bool(stays) and all(stay.on_the_cpu for stay in stays)
