"""One model load: the lines seen so far, and where they put the model."""

from msgspec import Struct, field

from staygpu_exporter.model import facts
from staygpu_exporter.model.facts import LogEntry, RunnerArguments, RunnerOptions
from staygpu_exporter.model.fault import Cause
from staygpu_exporter.model.value import Value, replace
from staygpu_exporter.model.vocabulary import ON_GPU, Placement

MOST_DEVICES = 64  # a log can name any number of them
_OF_ONE_MODEL = (facts.Offloaded, facts.Weights, facts.WorkingBuffer, facts.CacheSized, facts.ContextSet)


class Load(Value, kw_only=True):
    model: str | None
    title: str | None  # free text from the model file: for people, never for a label
    line: int
    placement: Placement
    layers: tuple[int, int] | None  # on the GPU, and in all
    context: int | None
    cpu_requested: bool
    cause: Cause | None
    cards: tuple[str, ...] = ()  # the names of those that it went to
    largest_context: int | None = None  # that would have been wholly on the GPU
    tokens_a_second: float | None = None  # only `diagnose` adds it
    free: int | None = None  # VRAM, before it began
    at: float | None = None  # when it began, where the log has times
    need: int | None = None  # the VRAM that it would take to be wholly on the GPU
    layers_requested: bool = False  # its owner chose to put only some of them there
    reason_is_missing: bool = False  # it is on the CPU, wholly or partly, and the lines that would say why are missing
    only_wished: bool = False  # no line says where it went, only where it was meant to go
    options: RunnerOptions = RunnerOptions()

    @property
    def fell_back(self) -> bool:
        """It missed the GPU, or failed, as a load does after a loss."""
        return self.placement not in ON_GPU and self.cause in (Cause.GPU_ACCESS_LOST, Cause.NO_GPU)


def is_gpu(device: str) -> bool:
    return not device.startswith(("CPU", "BLAS", "AMX")) and not device.endswith("_Host")


class Plan(Struct, kw_only=True):
    """The scheduler's lines. Older servers print them before they start the runner, newer ones after."""

    requested_layers: int | None = None
    gpu_layers: int | None = None
    layers: int | None = None
    context: int | None = None
    slots: int = 1
    overhead: int = 0
    estimate: facts.Planned | None = None  # the line that has the sizes
    free: tuple[int, ...] = ()
    host_free: int | None = None
    entry: LogEntry | None = None
    options: RunnerOptions | None = None

    @property
    def required(self) -> int | None:
        return self.estimate.required if self.estimate else None

    def add(self, planned: facts.Planned, entry: LogEntry) -> None:
        if planned.requested_layers is not None:
            self.requested_layers = planned.requested_layers
        self.layers, self.context = planned.layers or self.layers, planned.context or self.context
        self.slots = planned.slots or self.slots
        self.overhead, self.options = planned.overhead or self.overhead, planned.options or self.options
        self.estimate = planned if planned.required else self.estimate
        self.free = planned.free if planned.required else (*self.free, *planned.free)[-MOST_DEVICES:]
        if planned.gpu_layers is not None:
            self.gpu_layers, self.entry = planned.gpu_layers, entry


class Loading(Struct, kw_only=True):
    line: int
    latest: LogEntry
    at: float | None = None
    plan: Plan = field(default_factory=Plan)
    arguments: RunnerArguments | None = None  # None until the line that starts the runner
    title: str | None = None
    cuda_ready: bool = False
    init_failure: LogEntry | None = None
    no_gpu: LogEntry | None = None
    cards: dict[str, facts.RunnerCard] = {}
    offloaded: facts.Offloaded | None = None
    loader_weights: dict[str, int] = {}
    summary_weights: dict[str, int] = {}
    working_buffers: dict[tuple[str, str], int] = {}
    summary_buffers: dict[tuple[str, str], int] = {}
    caches: dict[int, facts.CacheSized] = {}  # by their cells
    projected: facts.Projected | None = None
    missing: int | None = None  # of the VRAM, by llama.cpp's own sum
    offloaded_entry: LogEntry | None = None
    overflowing: int = 0
    logged_context: int | None = None
    backends: set[bool] = set()  # for each that it loaded, whether that is a GPU's
    backend_entry: LogEntry | None = None
    wishes_gpu: bool | None = None
    kinds: set[type[facts.Fact]] = set()  # of the facts that its lines have given
    found_no_backend: bool = False
    searched_for_devices: bool = False
    did_not_fit: bool = False
    shortage: LogEntry | None = None  # the first allocation that failed
    complaint: LogEntry | None = None
    failure_report: LogEntry | None = None
    error: LogEntry | None = None  # the line that says why the runner gave up

    def add(self, entry: LogEntry) -> None:
        self.latest = entry
        if facts.DraftBegan in self.kinds and isinstance(entry.fact, _OF_ONE_MODEL):
            return
        self.kinds.add(type(entry.fact))
        match fact := entry.fact:
            case facts.Overflowing():
                self.overflowing += fact.layers
            case facts.ContextSet():
                self.logged_context = fact.context  # the line for one request follows the one for all
            case facts.BackendLoaded():
                self.backends.add(fact.is_gpu)
                self.found_no_backend |= fact.none_found
                self.backend_entry = self.backend_entry or entry
            case facts.DeviceWished():
                self.wishes_gpu = fact.is_gpu
            case facts.Planned():
                self.plan.add(fact, entry)
            case facts.HostMemory():
                self.plan.host_free = fact.free_with_swap
            case facts.ModelTitle():
                self.title = self.title or fact.title
            case facts.CudaReady():
                self.cuda_ready, self.init_failure, self.no_gpu = True, None, None
            case facts.CudaInitFailed():
                self.init_failure = entry
            case facts.RunnerHasNoGpu():
                self.no_gpu = self.no_gpu or entry
                self.searched_for_devices |= bool(fact.vendor) or not fact.is_final
            case facts.RunnerCard() if is_gpu(fact.device) and len(self.cards) < MOST_DEVICES:
                known = self.cards.get(fact.device, fact)
                self.cards[fact.device], self.no_gpu = replace(fact, total=fact.total or known.total), None
                self.cuda_ready |= fact.device.startswith("CUDA")
            case facts.Offloaded():
                # Trial passes come first, and each pass prints this line ahead of its buffers.
                self.offloaded, self.offloaded_entry, self.loader_weights = fact, entry, {}
                self.working_buffers, self.caches = {}, {}
            case facts.Weights() if len(self.loader_weights) + len(self.summary_weights) < MOST_DEVICES:
                (self.loader_weights if fact.from_loader else self.summary_weights)[fact.device] = fact.size
            case facts.WorkingBuffer() if len(self.working_buffers) + len(self.summary_buffers) < MOST_DEVICES:
                (self.working_buffers if fact.from_loader else self.summary_buffers)[fact.device, fact.kind] = fact.size
            case facts.CacheSized() if len(self.caches) < MOST_DEVICES:
                self.caches[fact.cells] = fact
            case facts.Projected():
                self.projected = self.projected or fact  # the first is for the settings as they were given
            case facts.Complaint():
                self.complaint = self.complaint or entry
            case facts.DidNotFit():
                self.did_not_fit, self.missing = True, self.missing or fact.missing
            case facts.AllocationFailed() | facts.HostMemoryShort():
                self.shortage = self.shortage or entry

    @property
    def model(self) -> str | None:
        return self.arguments.model if self.arguments else None

    @property
    def cpu_requested(self) -> bool:
        return self.plan.requested_layers == 0 or bool(self.arguments and self.arguments.cpu_requested)

    @property
    def layers_requested(self) -> bool:
        """Older releases of Ollama pass their own choice as -ngl, and log the user's in the plan."""
        asked = self.plan.requested_layers
        asked = self.arguments.gpu_layers if asked is None and self.arguments else asked
        return asked is not None and self.layers is not None and 0 < asked < self.layers[1]

    @property
    def options(self) -> RunnerOptions:
        options, asked = self.plan.options or (self.arguments or RunnerArguments()).options, self.plan.requested_layers
        return replace(options, named=options.named | {"num_gpu": asked}) if asked and asked > 0 else options

    @property
    def context(self) -> int | None:
        given = (self.arguments and self.arguments.context) or self.plan.context
        return given or self.logged_context or max(self.caches, default=None)

    @property
    def slots(self) -> int:
        """Those that have a cache of their own."""
        if self.caches:
            return max(self.caches[max(self.caches)].slots, 1)
        return max(self.plan.slots, self.arguments.slots if self.arguments else 1)

    @property
    def lacks_a_gpu_backend(self) -> bool:
        is_cpu_only = self.backends == {False} or bool(self.arguments and self.arguments.cpu_build)
        return is_cpu_only and not (self.cuda_ready or self.cards or self.init_failure)

    @property
    def found_no_gpu(self) -> bool:
        fact = self.no_gpu.fact if self.no_gpu else None
        return isinstance(fact, facts.RunnerHasNoGpu) and fact.is_final

    @property
    def log_ends_during_load(self) -> bool:
        """The CPU's buffers can come first, so until another line follows them, the card's may be yet to come."""
        meant_for_a_card = bool(self.offloaded and self.offloaded.gpu_layers) and not (self.init_failure or self.no_gpu)
        ends_there = isinstance(self.latest.fact, facts.Weights) and not (self.error or self.shortage)
        return meant_for_a_card and ends_there and not any(map(is_gpu, self.weights))

    @property
    def is_only_planned(self) -> bool:
        """The scheduler has decided to leave layers on the CPU, and no line of the runner says more."""
        plan, said_more = self.plan, self.weights or self.error or self.shortage or self.init_failure
        return bool(plan.estimate and plan.layers and (plan.gpu_layers or 0) < plan.layers and not said_more)

    @property
    def free(self) -> int | None:
        """VRAM on all its cards before the load."""
        known = [card.free for card in self.cards.values() if card.free is not None] or self.plan.free
        return self.projected.free if self.projected else sum(known) if known else None

    @property
    def weights(self) -> dict[str, int]:
        """Where the weights really went."""
        return self.loader_weights or ({} if facts.SummaryIsEstimate in self.kinds else self.summary_weights)

    @property
    def layers(self) -> tuple[int, int] | None:
        if self.offloaded and self.offloaded.layers:
            on_the_gpu = min(self.offloaded.gpu_layers, self.offloaded.layers) - self.overflowing
            return max(on_the_gpu, 0), self.offloaded.layers
        if self.plan.layers and self.plan.gpu_layers is not None:
            return min(self.plan.gpu_layers, self.plan.layers), self.plan.layers
        return None

    def placement(self, *, server_has_no_gpu: bool) -> Placement:
        """Buffers decide between GPU and CPU. Old builds print "offloaded 29/29" even with no card."""
        if self.wishes_gpu is not None:
            return Placement.GPU if self.wishes_gpu and not self.init_failure else Placement.CPU
        if self.offloaded and not self.offloaded.gpu_layers:
            return Placement.CPU
        has_no_gpu = self.no_gpu or server_has_no_gpu or (self.init_failure and not self.cards)
        if self.weights:
            if not any(map(is_gpu, self.weights)):
                return Placement.CPU
        elif self.cpu_requested or has_no_gpu or (self.lacks_a_gpu_backend and self.plan.gpu_layers):
            return Placement.CPU
        elif not self.offloaded:
            return Placement.CPU if self.plan.gpu_layers == 0 else Placement.UNKNOWN
        layers = self.layers
        return Placement.PARTIAL if layers and layers[0] < layers[1] else Placement.GPU
