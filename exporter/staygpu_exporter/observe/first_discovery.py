"""What a run's first search for GPUs found.

These are the only lines that no client can forge, since the server answers nobody until it has written them. That
holds only while they open the log, and lie at the container's start.
"""

import math

from staygpu_exporter.engines.gin import STREAM_SKEW
from staygpu_exporter.model import facts
from staygpu_exporter.model.facts import LogEntry
from staygpu_exporter.text import stamp_seconds

_STARTS_WITHIN = 60


class FirstDiscovery:
    def __init__(self, started_at: float) -> None:
        self._has_started = self._is_over = self.found_no_card = False
        self._starts_by = started_at + _STARTS_WITHIN
        self._ends_by = math.inf  # until the first access line

    def read(self, entry: LogEntry) -> None:
        has_begun = self._has_started or self._is_over
        match entry.fact:
            case facts.GpuDiscovered():
                self.found_no_card, self._is_over = False, True
            case facts.ServerStarted() if has_begun and entry.engine and entry.engine.searches_at_start:
                self.found_no_card, self._is_over = False, True  # forged, or started again by a script
            case _ if not self._is_over:
                # Only the runtime's time counts: the rest of an overlong line has none, and a client can write `time=`.
                self._read_opening(entry.fact, stamp_seconds(entry.prefix))

    def _read_opening(self, fact: facts.Fact, at: float | None) -> None:
        if at is None or at > self._ends_by:
            self._is_over = True
            return
        match fact:
            case facts.ServerStarted():
                self._has_started, self._is_over = True, at > self._starts_by
            case facts.NothingDiscovered():
                self.found_no_card, self._is_over = self._has_started, True
            case facts.AccessLines():
                self._ends_by = min(self._ends_by, at + STREAM_SKEW)
            case facts.LoadBegan():
                self._is_over = True
