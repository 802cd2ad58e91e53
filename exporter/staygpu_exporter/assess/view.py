"""What a detector may look at."""

import math
from dataclasses import dataclass

from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.grant import Exposure
from staygpu_exporter.model.readings import Access, HostReading
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.observe.observations import Observations


@dataclass(frozen=True, kw_only=True)
class View:
    """A detector changes none of it."""

    observed: Observations  # this run's log, probe and API
    host: HostReading  # the cards and who holds them; empty for a saved log
    models: tuple[Model, ...]  # those that are loaded, and where they run
    exposure: Exposure
    now: float

    @property
    def lost(self) -> bool:
        """The log is believed only where the probe cannot tell, or the owner trusts it."""
        observed = self.observed
        cannot_tell = observed.probe is not None and observed.probe.access is Access.CANNOT_TELL
        logged = observed.logged_loss is not None and (observed.trust_log or cannot_tell)
        return observed.container.wants_gpu and (observed.denied or logged)

    @property
    def missed(self) -> list[Model]:
        return [model for model in self.models if model.missed_the_gpu]

    @property
    def fallen(self) -> list[Model]:
        """Those of them that a loss would explain."""
        return [model for model in self.missed if model.cause in (None, Cause.GPU_ACCESS_LOST, Cause.NO_GPU)]

    @property
    def unexplained(self) -> list[Model]:
        """Those of them that no proven loss explains."""
        restored_at = self.observed.restored_at or -math.inf
        return [] if self.lost else [model for model in self.missed if model.loaded_at > restored_at]
