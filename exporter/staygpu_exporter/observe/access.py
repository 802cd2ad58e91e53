"""Whether a run can open its GPU, by the probes."""

import math
from collections import deque

from staygpu_exporter.model.readings import Access, Probe

_MOST_LOSSES = 16
_YOUNG = 15


class AccessHistory:
    def __init__(self, now: float, started_at: float, *, was_denied: bool) -> None:
        self._young_since = started_at if now - started_at < _YOUNG else 0  # its start stands for an opening
        self.probe: Probe | None = None
        self.failed: Probe | None = None  # the last that could tell, unless it opened the GPU
        self.opened_at = self.restored_at = 0.0  # the latter is the first opening after a denial
        self.first_denied_at: float | None = None
        # Each from the last opening before it to the first after it.
        self._losses = deque([(now, math.inf)] * was_denied, maxlen=_MOST_LOSSES)

    def add(self, probe: Probe) -> None:
        self.probe, is_lost = probe, self.was_lost_at(math.inf)
        if probe.access is Access.OPEN:
            self.failed, self.opened_at = None, probe.at
            if is_lost:
                self._losses[-1], self.restored_at = (self._losses[-1][0], probe.at), probe.at
        elif probe.access is not Access.CANNOT_TELL:
            self.failed = probe
        if probe.access is Access.DENIED and not is_lost:
            self._losses.append((self.opened_at or self._young_since or probe.at, math.inf))
        if probe.access is Access.DENIED:
            self.first_denied_at = self.first_denied_at or probe.at

    @property
    def denied(self) -> bool:
        return self.failed is not None and self.failed.access is Access.DENIED

    @property
    def was_ever_denied(self) -> bool:
        return bool(self._losses)

    @property
    def cannot_tell(self) -> bool:
        return self.probe is not None and self.probe.access is Access.CANNOT_TELL

    def was_lost_at(self, moment: float) -> bool:
        return any(began <= moment <= ended for began, ended in self._losses)
