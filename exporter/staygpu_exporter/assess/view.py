"""What a detector may look at."""

from collections.abc import Mapping, Sequence

from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.readings import Holders, HostReading
from staygpu_exporter.model.snapshot import Model
from staygpu_exporter.model.value import Value
from staygpu_exporter.observe.exits import Exits
from staygpu_exporter.observe.observations import Observations
from staygpu_exporter.observe.xids import SeriousXid


class Surroundings(Value, kw_only=True):
    """What is the same for every container."""

    host: HostReading
    holders: Holders = {}  # by name and card
    xids: Sequence[SeriousXid] = ()
    clients: Mapping[str, str] = {}  # the names of containers, by address


class View(Surroundings, kw_only=True):
    """A detector changes none of it."""

    observed: Observations
    models: tuple[Model, ...]
    last_on_gpu: Mapping[str | None, tuple[float, float]]  # by key: a runner's start, and its last reading there
    exits: Exits
    now: float

    @property
    def lost(self) -> bool:
        """The log is believed only where the probe cannot tell, or the owner trusts it."""
        observed = self.observed
        logged = observed.logged_loss is not None and (observed.settings.trust_log or observed.access.cannot_tell)
        return observed.container.wants_gpu and (observed.access.denied or logged)

    @property
    def missed(self) -> list[Model]:
        return [model for model in self.models if model.missed_the_gpu]

    @property
    def fallen(self) -> list[Model]:
        """Those of them that a loss would explain."""
        return [model for model in self.missed if model.cause in (None, Cause.GPU_ACCESS_LOST, Cause.NO_GPU)]
