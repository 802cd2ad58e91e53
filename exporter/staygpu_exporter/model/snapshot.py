"""What the monitor publishes. Nothing in it changes afterwards, so any thread may read it."""

from collections.abc import Mapping
from enum import Enum, auto

from staygpu_exporter.model.change import Change
from staygpu_exporter.model.container import Container
from staygpu_exporter.model.counts import Counts
from staygpu_exporter.model.facts import RunnerOptions
from staygpu_exporter.model.fault import Cause, Fault, Remedy
from staygpu_exporter.model.grant import Exposure
from staygpu_exporter.model.hint import Hint
from staygpu_exporter.model.readings import HostReading, Listing, Probe
from staygpu_exporter.model.value import Value
from staygpu_exporter.model.vocabulary import Placement, State
from staygpu_exporter.model.work import ProcessId


class Model(Value, kw_only=True):
    name: str
    placement: Placement
    key: str | None = None  # as the log names it
    logged: Placement | None = None  # by the lines of its runner's own load, which also give the cause
    cause: Cause | None = None
    gpu_layers_ratio: float | None = None
    claimed_gpu_ratio: float | None = None
    runner_pid: int | None = None
    vram: int | None = None  # that its runner holds
    need: int | None = None  # the VRAM that it would take to be wholly on the GPU
    cpu_requested: bool = False
    split_requested: bool = False  # its owner chose to put only a part of it on the GPU
    too_large: bool = False  # for its cards, even if they were empty
    wish_unknown: bool = False  # some of it is on the CPU, and nothing shows whether by request
    tokens_a_second: float | None = None
    reload_context: int | None = None
    options: RunnerOptions = RunnerOptions()
    pinned: bool = False
    was_pinned: bool = False  # until the server set out to unload it, which a stuck request holds up
    keep_alive: float | None = None  # unless that is the server's default
    used_after: float = 0.0  # a request to it has ended since then
    lacks_room: bool = False  # loading it again now would push another model off the card, or may
    permanent: bool = False
    embeds_only: bool = False
    is_listed: bool = True  # by the API. Otherwise only its runner is known.
    is_current: bool = True  # otherwise this is the last that was known before its sources went silent
    is_settling: bool = False  # it is loading, or the readings that will place it are on their way
    runner_has_ended: bool = False  # though the API goes on listing it
    loaded_at: float = 0.0  # its runner's start or, failing that, the first sign of it
    began_at: float = 0.0  # the same, but the start of its load where only the log shows that

    @property
    def is_as_wished(self) -> bool:
        is_split_for_good = self.placement is Placement.PARTIAL and (self.split_requested or self.too_large)
        return self.placement is Placement.GPU or self.cpu_requested or is_split_for_good

    @property
    def meant_for_the_gpu(self) -> bool:
        """At least in part."""
        return not (self.cpu_requested or (self.wish_unknown and self.placement is Placement.CPU))

    @property
    def missed_the_gpu(self) -> bool:
        return self.placement is Placement.CPU and self.meant_for_the_gpu


class Activity(Value, kw_only=True):
    busy: str | None = None  # why
    quiet: bool = False  # just measured. Where neither is set, nobody has looked.
    holds_model: bool = False  # or may, where nothing can tell
    permanent: bool = False  # it will never load a model again
    last_request_at: float = 0.0
    measured_at: float = 0.0
    quiet_since: float = 0.0  # by an unbroken row of samples
    has_clients: bool = False  # one is connected, and may have a request that hangs
    is_stale: bool = False  # an earlier snapshot already had this measurement


class BlindSpot(Enum):
    """What staygpu would have to know to say `ok`."""

    ACCESS = auto()  # whether the container can open its GPU
    MODELS = auto()
    PLACEMENT = auto()
    WISH = auto()  # why a model is not wholly on the GPU
    PROGRESS = auto()  # whether its work moves on


class Stall(Value):
    """A sign of a hang that is no proof, or not yet."""

    text: str
    is_overdue: bool  # it has lasted for --stuck-after


class Assessment(Value, kw_only=True):
    container: Container
    state: State
    blind_spot: BlindSpot | None = None
    stall: Stall | None = None
    suspected: frozenset[Cause] = frozenset()  # their proof takes time, so their absence does not end an incident
    checked_at: float = 0.0  # when its processes were last checked
    processes: frozenset[ProcessId] = frozenset()  # its server and its runners
    processes_at: float = 0.0
    complete: bool = False  # otherwise a fault that is not listed may only be out of sight
    is_settling: bool = False  # its models have just changed, and the next readings may show more
    started_at: float = 0.0
    listed_at: float = 0.0  # when the runtime was last asked about the container
    faults: tuple[Fault, ...] = ()  # the active faults, one for each cause
    hints: tuple[Hint, ...] = ()
    models: tuple[Model, ...] = ()
    free_vram: int | None = None  # on its cards
    models_at: float = 0.0  # when the API last listed them
    slow_requests: tuple[tuple[float, int], ...] = ()  # on the CPU since the last assessment: when, and how many
    holders: tuple[tuple[str, int], ...] = ()  # of its cards while it has a fault, by name and bytes, largest first
    probe: Probe | None = None
    failed_probe: Probe | None = None  # the last that could tell, unless it opened the GPU
    exposure: Exposure = Exposure()
    lost_at: float | None = None  # when this run was first seen without its GPU, if it still is
    was_updated: bool = False  # someone ran `docker update` on this run
    expects_gpu: bool = True
    has_gpu: bool | None = None
    activity: Activity = Activity()
    version: str | None = None
    comes_back_serving: bool = True  # a restart starts its server again, which is not so if someone ran that by exec
    sources: Mapping[str, str | None] = {}  # each one's problem, once it has been tried

    @property
    def causes(self) -> frozenset[Cause]:
        return frozenset(found.cause for found in self.faults)

    def fault_of(self, cause: Cause) -> Fault | None:
        return next((fault for fault in self.faults if fault.cause is cause), None)

    def fault_for(self, remedy: Remedy) -> Fault | None:
        return next((fault for fault in self.faults if fault.remedy is remedy), None)


class Snapshot(Value, kw_only=True):
    at: float = 0.0  # in loop time, like every time here but those of an Incident and a Container
    skew: float = 0.0
    listing: Listing | None = None  # None until the source has first answered
    host: HostReading | None = None
    holders: Mapping[tuple[str, str], int] = {}  # bytes by container name and GPU
    xids: Mapping[tuple[str, int], int] = {}  # counts by GPU and code
    host_faults: frozenset[Cause] = frozenset()  # of the driver or a card, by NVML
    assessments: tuple[Assessment, ...] = ()
    counts: Mapping[str, Counts] = {}  # of the containers whose backlog has been read
    changes: tuple[Change, ...] = ()  # since the last snapshot

    @property
    def sources(self) -> dict[str, str | None]:
        """Each one's problem, once it has been tried. NVML is none where only other vendors' cards are in use."""
        watched = [seen.container for seen in self.assessments]
        needs_nvml = not watched or any(each.wants_gpu or not each.other_gpu for each in watched)
        host = self.host if self.host and (needs_nvml or self.host.gpus) else None
        return {name: answer.problem for name, answer in (("nvml", host), ("runtime", self.listing)) if answer}

    def wall(self, at: float | None) -> float | None:
        return round(at + self.skew, 3) if at else None
